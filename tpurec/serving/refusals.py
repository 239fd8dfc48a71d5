"""The errors that a client is told of, with their HTTP statuses."""

import traceback
from http import HTTPStatus

from tpurec.serving.requests import BadRequest, TooLarge
from tpurec.training.notes import escaped, say

_LONGEST = 600
"""A message may quote a client's text, and gRPC sends it in a header of limited size."""


class Refusal(Exception):
    """The error of a request that gets no answer but a status and a message."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        if len(message) > _LONGEST:
            message = f"{message[: _LONGEST // 2]} ... {message[-_LONGEST // 2 :]}"
        super().__init__(escaped(message))
        self.status = status


def as_refusal(error: Exception) -> Refusal:
    """An error that is not the client's is logged, and the client learns only its type."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, TooLarge):
        return Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, str(error))
    if isinstance(error, BadRequest):
        return Refusal(HTTPStatus.BAD_REQUEST, str(error))
    frames = "".join(traceback.format_tb(error.__traceback__))
    say(f"A request failed with {error!r:.{_LONGEST}}, at:\n{frames.rstrip()}")
    return Refusal(
        HTTPStatus.INTERNAL_SERVER_ERROR,
        f"The server failed with {type(error).__name__}. Its log has the cause.",
    )
