"""The stored usage adds up to what was metered, over any stretch that can be asked for."""

import asyncio
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from ray_pg_resize.service.usage import Row, UsageLog

HOUR, DAY = 3600, 86400
START = 20_000 * DAY


class Store(dict):
    async def keys(self, prefix):
        return [key for key in self if key.startswith(prefix)]

    async def get(self, keys):
        return {key: self[key] for key in keys if key in self}

    async def put(self, key, value, *, overwrite):
        self[key] = value

    async def delete(self, key, *, by_prefix):
        del self[key]


def one(group="g"):
    return Row(queue="q", group=group, resource="GPU", held=1, borrowed=0.5, idle=0.25)


@given(
    st.lists(st.integers(0, 100) | st.integers(0, 3 * HOUR) | st.integers(0, 5 * DAY), max_size=30),
    st.integers(0, HOUR) | st.integers(0, 20 * DAY),
)
def test_each_reading_counts_once_from_the_start_of_the_period(gaps, age):
    async def check():
        store, times = Store(), [START]
        for gap in gaps:
            times.append(times[-1] + gap)
        for at in times:
            await UsageLog(store).add([one()], at)  # As after a restart.
        since = times[-1] - age
        period = 60 if age < 3 * HOUR else HOUR if age < 8 * DAY else DAY
        (row,) = await UsageLog(store).since(since, times[-1])
        assert row.held == sum(at >= since - since % period for at in times) == 4 * row.idle

    asyncio.run(check())


def test_the_records_are_bounded_and_a_queues_sum_stays_right():
    async def check():
        log = UsageLog(store := Store())
        await log.add([one(str(n)) for n in range(3000)], START)
        rows = await log.since(0, START)
        assert (len(rows), sum(row.held for row in rows)) == (1001, 3000)
        await log.add([one()], START + 402 * DAY)
        assert len(store) == 3

    asyncio.run(check())


def test_a_stored_record_opens_whole():
    stored = bytes.fromhex(Path(__file__).with_name("usage_record.hex").read_text())
    log = UsageLog(Store({b"usage/86400/%d" % START: stored}))
    assert asyncio.run(log.since(0, START)) == [one()]
