"""Puts the REST handler behind aiohttp."""

import asyncio
import logging
import os

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from tpurec.serving import rest
from tpurec.serving.service import Service

_log = logging.getLogger(__name__)
# Malformed HTTP gets its 400, and must not fill the log with tracebacks.
_log.addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
)


class HttpServer:
    """The REST port of a service."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._active = 0
        self._idle = asyncio.Event()
        server = web.Server(
            self._handle,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=_log,
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=1)

    async def start(self, host: str, port: int) -> int:
        """Returns the port, which the system chooses if it is 0."""
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, host, port, backlog=2048).start()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise OSError(
                f"Cannot listen for REST on port {port} of {host}: {reason}. Choose another --port "
                "or --host."
            ) from None
        return self._runner.addresses[0][1]

    async def stop(self) -> int:
        """Finish the requests that have begun. Returns the number that ran out of time."""
        for site in self._runner.sites:
            await site.stop()
        # aiohttp's own shutdown reads no more, so a body that is on its way would never end.
        try:
            async with asyncio.timeout(self._service.limits.drain_seconds):
                while self._active:
                    self._idle.clear()
                    await self._idle.wait()
        except TimeoutError:
            pass
        unfinished = self._active
        await self._runner.cleanup()
        return unfinished

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        service = self._service
        self._active += 1
        try:
            if (body := await self._read(request)) is None:
                answer = rest.refuse(rest.body_too_large(service.limits.max_body_bytes))
                service.metrics.count_request("rest", answer.status)
            else:
                path = request.rel_url.raw_path
                answer = await rest.handle(service, request.method, path, request.headers, body)
        finally:
            self._active -= 1
            if not self._active:
                self._idle.set()
        response = web.Response(status=answer.status, body=answer.body, headers=answer.headers)
        if service.is_draining or body is None:
            response.force_close()
        return response

    async def _read(self, request: web.BaseRequest) -> bytes | None:
        """The body, or None as soon as it is known to be too large."""
        room = self._service.limits.max_body_bytes
        if (request.content_length or 0) > room:
            return None
        expects = request.headers.get("Expect", "").lower() == "100-continue"
        if expects and request.version == HttpVersion11 and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        chunks = []
        while chunk := await request.content.readany():
            if (room := room - len(chunk)) < 0:
                return None
            chunks.append(chunk)
        return b"".join(chunks)
