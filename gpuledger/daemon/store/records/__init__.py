"""The JSON bodies of the store's rows. These classes, and not the core's, are the disk format.

Each record has `of`, which makes it from the core's value, and `load`, which makes that value
again. So the core may be renamed and remodelled freely, and only those two methods change.

To store a new field, add it to its record with a default, and to `of` and `load`. Never rename or
remove a record's field without a migration in `database.MIGRATIONS`.
"""

from gpuledger.daemon.store.records.books import BooksRecord
from gpuledger.daemon.store.records.lease import LeaseRecord, UsualRecord

__all__ = ["BooksRecord", "LeaseRecord", "UsualRecord"]
