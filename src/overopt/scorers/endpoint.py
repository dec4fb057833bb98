"""Requests to a judge's or a reward server's address. The `openai` client retries them, and honours Retry-After."""

import asyncio
from collections import Counter
from typing import Any
from urllib.parse import urlsplit

from overopt.base.errors import UserError
from overopt.base.extras import require
from overopt.base.files import Row
from overopt.functions import secrets
from overopt.scorers.calls import REQUESTS_AT_ONCE, Outcome
from overopt.scorers.settings import EndpointSettings

_CHAT = "/chat/completions"
_TIMEOUT = 180  # seconds, as in OpenRLHF
_LONGEST_PAUSE = 120  # the client gives up on a longer Retry-After
_DOWN_AFTER = 20  # failed requests in a row, beyond those that were sent at one time
_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent"}
_ADVICE = {401: "api_key", 402: "api_key", 403: "api_key", 404: "url and {}.served_model", 405: "url"}


class Failed(Exception):
    """One request got no reply, even after its retries."""

    def __init__(self, problem: str, status: int | None = None) -> None:
        super().__init__(problem)
        self.status, self.outcome = status, Outcome(None, problem=problem, is_failure=True)


def check_client(name: str) -> None:
    require("openai", "api", f"{name}.url")


def address(settings: EndpointSettings) -> Row:
    """For an identity: with no key or login, so that a new one repeats no call."""
    return secrets.counted({"url": settings.url, "arguments": settings.arguments}) | {"model": settings.served_model}


class Endpoint:
    def __init__(self, name: str, settings: EndpointSettings, spent: Counter[str]) -> None:
        import openai

        self.url, self.concurrency = str(secrets.revealed(settings.url)), settings.concurrency or REQUESTS_AT_ONCE
        self._name, self._settings, self._spent, self._failures = name, settings, spent, 0
        self._timeout = settings.timeout or _TIMEOUT
        connections = openai.DefaultAsyncHttpxClient(follow_redirects=False, event_hooks={"request": [self._sign]})
        self._client = openai.AsyncOpenAI(
            base_url=self.url, api_key="-", timeout=self._timeout, max_retries=settings.retries, http_client=connections
        )

    @property
    def chat_url(self) -> str:
        """The user may have given the route too."""
        url = urlsplit(self.url)
        return url._replace(path=url.path.rstrip("/").removesuffix(_CHAT) + _CHAT).geturl()

    async def post(self, url: str, body: Row) -> Row:
        """Raises `Failed` for what may concern this request alone, and `UserError` for what concerns all."""
        try:
            reply = await self._post(url, body)
        except Failed as failure:
            self._failures = self._failures + 1 if failure.status not in (400, 413, 422) else 0
            if self._failures > _DOWN_AFTER + self.concurrency:
                raise UserError(
                    f"{self._name}.url: {self._failures} requests in a row have failed: {failure}.\n"
                    "Repeat the command when the server works again."
                ) from None
            raise
        self._failures = 0
        return reply

    def choice(self, completion: Row) -> Row:
        """The first of a chat completion, whose tokens now count as spent."""
        usage, choice = completion.get("usage") or {}, completion["choices"][0]
        self._spent.update({name: usage.get(name) or 0 for name in ("prompt_tokens", "completion_tokens")})
        return choice

    def unreadable(self, reply: Row) -> Outcome:
        return Failed(f"the reply is no chat completion: {self.scrubbed(str(reply))}").outcome

    def scrubbed(self, text: str) -> str:
        return " ".join(secrets.scrubbed(text, self._settings.private).split())[:300]

    async def _post(self, url: str, body: Row) -> Row:
        import openai

        self._spent["retries"] -= 1  # `_sign` counts the first try too
        name, tries = self._name, f"{self._name}.retries={self._settings.retries}"
        try:  # the client's own limit starts again with each byte that arrives
            async with asyncio.timeout((self._timeout + _LONGEST_PAUSE) * (self._settings.retries + 1)):
                reply = await self._client.post(url, body=body, cast_to=object)
        except (openai.APITimeoutError, TimeoutError):
            raise Failed(f"no reply within {name}.timeout={self._timeout:g} seconds, with {tries}") from None
        except openai.APIConnectionError:
            raise Failed(f"the connection to {name}.url was refused or dropped, with {tries}") from None
        except openai.APIStatusError as error:
            status = error.status_code
            problem = f"the server answered {status} ({self.scrubbed(error.response.text)})"
            if status in _ADVICE or status < 400:
                keys = _ADVICE.get(status, "url: a redirect is not followed, since the key would go along").format(name)
                raise UserError(f"{name}: {problem}.\nCheck {name}.{keys}.") from None
            raise Failed(problem, status) from None
        except ValueError:
            reply = "broken JSON"
        if not isinstance(reply, dict):
            raise Failed(f"the reply from {name}.url is no JSON object: {self.scrubbed(str(reply))[:60]}")
        return reply

    async def _sign(self, request: Any) -> None:
        """The client adds OpenAI's organization and headers from the environment, which are for no other address."""
        self._spent["retries"] += 1
        login = request.headers.get("authorization") if request.url.userinfo else None
        for name in set(request.headers).difference(_HEADERS):
            del request.headers[name]
        key = str(secrets.revealed(self._settings.api_key) or "").strip()
        if key or login:
            request.headers["authorization"] = f"Bearer {key}" if key else login
