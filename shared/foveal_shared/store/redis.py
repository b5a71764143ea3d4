"""A store in Redis, with one value for each entry. An index applies the size limit to Foveal's keys only."""

from collections.abc import Sequence
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from foveal_shared.store.entry import Body
from foveal_shared.store.medium import Refused, ServerRecords

_INDEX = ("foveal:uses", "foveal:sizes")  # each entry's last use; each entry's bytes, and their `total`
_OVERHEAD_BYTES = 512  # an entry's name, three times, and Redis's own records
_LARGEST_VALUE = 2**29
# `Store` times out much sooner. These only end the thread that it has abandoned.
_CONNECT_SECONDS, _SOCKET_SECONDS = 5, 60

_PRELUDE = """
local uses, sizes = KEYS[1], KEYS[2]
local time = redis.call('TIME')
local now = time[1] .. string.format('%06d', time[2])
local function drop(name)
    redis.call('DEL', name)
    redis.call('HINCRBY', sizes, 'total', 0 - (redis.call('HGET', sizes, name) or 0))
    redis.call('HDEL', sizes, name)
    redis.call('ZREM', uses, name)
end
"""
# `pcall` ignores errors: a full or read-only Redis rejects the new time, but can still be read.
_TOUCH = """
local found = {}
for place, name in ipairs(ARGV) do
    found[place] = redis.call('EXISTS', name)
    if found[place] == 1 then redis.pcall('ZADD', uses, 'XX', now, name) end
end
return found
"""
_RESERVE = """
local name, size, most = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
drop(name)
local total = redis.call('HINCRBY', sizes, 'total', size)
while total > most do
    local oldest = redis.call('ZRANGE', uses, 0, 0)[1]
    if oldest then
        drop(oldest)
    else  -- Redis has evicted the uses by itself
        redis.call('DEL', sizes)
        redis.call('HSET', sizes, 'total', size)
    end
    total = tonumber(redis.call('HGET', sizes, 'total'))
end
redis.call('HSET', sizes, name, size)
redis.call('ZADD', uses, now, name)
"""
# Writes may be refused, and an account may not be allowed INFO.
_HEARTBEAT = """
local servers, first = KEYS[1], KEYS[2]
local info = redis.pcall('INFO', 'server')
local run = type(info) == 'string' and string.match(info, 'run_id:(%x+)') or ''
local written = redis.pcall('HSET', servers, ARGV[1], ARGV[2])
redis.pcall('SETNX', first, run)
for place = 3, #ARGV do redis.pcall('HDEL', servers, ARGV[place]) end
local added = type(written) == 'number' and written or -1
return {redis.call('HGETALL', servers), added, redis.call('TIME'), run, redis.call('GET', first) or run}
"""


class Redis:
    def __init__(self, url: str, max_bytes: int) -> None:
        """Raises `ValueError` for a bad URL."""
        self._max_bytes = max_bytes
        self._client: Any = redis.Redis.from_url(
            url,
            protocol=2,
            socket_connect_timeout=_CONNECT_SECONDS,
            socket_timeout=_SOCKET_SECONDS,
            retry=Retry(NoBackoff(), 0),
        )

    def check(self) -> None:
        try:
            self.touch([b""])
        except (redis.AuthenticationError, redis.ResponseError, TypeError) as error:
            raise ValueError(str(error)) from error

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        return [bool(found) for found in _run(self._client, _TOUCH, *map(_name, keys))]

    def read(self, keys: Sequence[bytes]) -> list[bytes | None]:
        commands, names = self._client.pipeline(transaction=False), list(map(_name, keys))
        _run(commands, _TOUCH, *names)
        entries: list[bytes | None] = commands.mget(names).execute()[1]
        return entries

    def write(self, key: bytes, header: bytes, body: Body, replaces: bool = False) -> None:
        size = len(header) + len(body) + _OVERHEAD_BYTES
        if size > min(self._max_bytes, _LARGEST_VALUE):
            bound = "--store-max-gb" if size > self._max_bytes else "Redis's limit for a value"
            raise Refused(f"an entry of {size} bytes is above {bound}")
        commands = self._client.pipeline(transaction=True)
        _run(commands, _RESERVE, _name(key), size, self._max_bytes)
        try:
            commands.set(_name(key), memoryview(header + body)).execute()
        except redis.ResponseError as error:  # its first part repeats the command, with the entry
            raise Refused(str(error).rpartition("caused error: ")[2]) from error

    def heartbeat(self, server: str, record: bytes, expired: Sequence[str]) -> ServerRecords:
        answer = self._client.eval(_HEARTBEAT, 2, "foveal:servers", "foveal:run", server, record, *expired)
        pairs, added, (seconds, microseconds), run, first_run = answer
        records = dict(zip(map(bytes.decode, pairs[::2]), pairs[1::2], strict=True))
        now = int(seconds) + int(microseconds) / 1e6
        return ServerRecords(records, added >= 0, added == 1, now, run.decode(), first_run.decode())

    def delete(self, key: bytes) -> None:
        try:
            _run(self._client, "drop(ARGV[1])", _name(key))
        except redis.ResponseError as error:
            raise Refused(str(error)) from error

    def close(self) -> None:
        self._client.close()


def _run(client: Any, script: str, *arguments: str | int) -> Any:
    return client.eval(_PRELUDE + script, len(_INDEX), *_INDEX, *arguments)


def _name(key: bytes) -> str:
    return f"foveal:{key.hex()}"
