"""The JSON bodies of the store's rows. These classes, and not the core's, are the disk format.

A row's record has `of`, which makes it from the core's value, and `load`, which makes that value
again. They copy the fields that have the same name on both sides, and list every other field with
its conversion. `of` also lists each nested record and enum, which `load` converts by the core's
types. So when the core is renamed or remodelled, only those two methods change.

To store a new field, add it to its record with a default. If the core names or shapes it in
another way, convert it in `of` and `load`. Never rename or remove a record's field without a
migration in `database.MIGRATIONS`.
"""

from gpuledger.daemon.store.records.books import BooksRecord
from gpuledger.daemon.store.records.lease import LeaseRecord, UsualRecord
from gpuledger.daemon.store.records.reservation import ReservationRecord

__all__ = ["BooksRecord", "LeaseRecord", "ReservationRecord", "UsualRecord"]
