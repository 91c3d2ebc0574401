"""Which driver calls make up a reading, on a card that a test dictates."""

import pytest

from gpuledger.core.sampling import ListWhen, Sampler
from gpuledger.gpus.backend import Call
from gpuledger.units import GIB, MIB

COMPUTE, GRAPHICS, MPS = Call.COMPUTE, Call.GRAPHICS, Call.MPS


class Driver:
    """Each list takes 5 ms."""

    def __init__(self):
        self.now, self.hidden_bytes, self.growth_bytes = 0.0, 0, 0
        self.lists = {COMPUTE: {1: GIB}, GRAPHICS: {}, MPS: {}}
        self.sampler = Sampler(lambda: self.now, lists=True)
        self.sample()

    def sample(self, when=ListWhen.IF_MOVED):
        """The sample. `called` then has the lists that it read."""
        return self.run(self.sampler.sample(when))

    def run(self, calls):
        self.called, answer = [], None
        try:
            while True:
                answer = self._answer(calls.send(answer))
        except StopIteration as stop:
            return stop.value

    def _answer(self, call):
        if call is Call.TOTAL:
            sizes = {pid: n for sizes in self.lists.values() for pid, n in (sizes or {}).items()}
            return self.hidden_bytes + sum(sizes.values())
        self.called.append(call)
        self.now += 0.005
        sizes = self.lists[call] and dict(self.lists[call])
        self.hidden_bytes += self.growth_bytes
        return sizes


@pytest.fixture
def driver():
    return Driver()


def test_no_list_is_read_while_the_total_stands_still(driver):
    sample = driver.sample()
    assert (driver.called, sample.sizes, sample.outdated) == ([], {1: GIB}, False)


def test_the_compute_list_alone_is_read_if_it_explains_the_total(driver):
    driver.lists[COMPUTE][2], driver.hidden_bytes = GIB, 9 * MIB
    assert (driver.sample().sizes, driver.called) == ({1: GIB, 2: GIB}, [COMPUTE])


def test_a_moved_total_with_no_list_is_outdated(driver):
    driver.lists[COMPUTE][1] += 1
    sample = driver.sample(ListWhen.NEVER)
    assert (driver.called, sample.used_bytes, sample.outdated) == ([], GIB + 1, True)


@pytest.mark.parametrize(
    ("call", "called"), [(GRAPHICS, [COMPUTE, GRAPHICS]), (MPS, [COMPUTE, GRAPHICS, MPS])]
)
def test_another_list_is_read_only_when_its_processes_move(driver, call, called):
    driver.lists[call][2] = GIB
    assert (driver.sample().sizes, driver.called) == ({1: GIB, 2: GIB}, called)
    driver.lists[COMPUTE][1] = 2 * GIB
    assert (driver.sample().sizes, driver.called) == ({1: 2 * GIB, 2: GIB}, [COMPUTE])
    driver.lists[call].clear()
    assert (driver.sample().sizes, driver.called) == ({1: 2 * GIB}, [COMPUTE, call])


def test_a_process_in_two_lists_follows_the_newer_figure(driver):
    driver.lists[GRAPHICS] = {1: GIB, 2: GIB}
    driver.sample()
    driver.lists[COMPUTE][1] = driver.lists[GRAPHICS][1] = 100 * MIB
    assert (driver.sample().sizes, driver.called) == ({1: 100 * MIB, 2: GIB}, [COMPUTE])


def test_memory_in_no_list_is_searched_for_once(driver):
    driver.hidden_bytes = 73 * MIB
    driver.sample()
    assert driver.called == [COMPUTE, GRAPHICS, MPS]
    for driver.hidden_bytes in (73 * MIB, 0):
        driver.sample(ListWhen.ALWAYS)
        assert driver.called == [COMPUTE]


def test_a_newcomer_is_found_though_an_allocation_in_flight_is_listed_as_it_comes(driver):
    driver.hidden_bytes = GIB
    driver.sample()
    driver.hidden_bytes, driver.lists[COMPUTE][1], driver.lists[MPS][2] = 0, 2 * GIB, 70 * MIB
    assert driver.sample().sizes == {1: 2 * GIB, 2: 70 * MIB}


def test_a_total_that_moves_once_during_the_list_needs_no_search(driver):
    driver.growth_bytes = GIB
    assert (driver.sample(ListWhen.ALWAYS).torn_bytes, driver.called) == (GIB, [COMPUTE])


def test_a_newcomer_is_found_though_the_total_is_torn(driver):
    driver.lists[MPS][2], driver.growth_bytes = 400 * MIB, GIB
    assert driver.sample().sizes == {1: GIB, 2: 400 * MIB}


@pytest.mark.parametrize(("stays", "pause_seconds"), [(True, 0.075), (False, 0.135)])
def test_a_search_that_was_put_off_leaves_a_pause_only_if_the_memory_has_gone(
    driver, stays, pause_seconds
):
    driver.now, driver.hidden_bytes = driver.now + 0.06, 73 * MIB
    assert (driver.sample(ListWhen.HURRIED).unsearched, driver.called) == (True, [COMPUTE])
    driver.now, driver.hidden_bytes = driver.now + 0.06, 73 * MIB if stays else 0
    driver.run(driver.sampler.glance())
    sample = driver.sample(ListWhen.ALWAYS)
    assert not sample.unsearched
    assert sample.pause_seconds == pytest.approx(pause_seconds, abs=0.011)


@pytest.mark.parametrize("call", [COMPUTE, GRAPHICS])
def test_if_a_list_fails_no_sizes_are_given(driver, call):
    driver.lists[call], driver.hidden_bytes = None, 2 * GIB
    assert driver.sample().sizes is None


def test_a_pause_lasts_until_a_list_says_what_moved(driver):
    driver.lists[COMPUTE][1] += GIB
    for when in (ListWhen.NEVER, ListWhen.NEVER, ListWhen.IF_MOVED):
        driver.now += 0.04
        sample = driver.sample(when)
    assert sample.pause_seconds == pytest.approx(0.13)


@pytest.mark.parametrize(("moved_bytes", "pause_seconds"), [(0, 0.035), (GIB, 0.315)])
def test_glances_cover_a_late_poll_only_while_the_total_is_still(
    driver, moved_bytes, pause_seconds
):
    driver.lists[COMPUTE][1] += moved_bytes
    for _ in range(10):
        driver.now += 0.03
        driver.run(driver.sampler.glance())
    driver.lists[COMPUTE][1] = GIB
    driver.now += 0.01
    assert driver.sample().pause_seconds == pytest.approx(pause_seconds)
