"""What opens a prompt: the statement's figures and the premises for all, and context for workers alone."""

import re
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from qedflow.core.chat import Image, Message, Request
from qedflow.core.config.roles import WORKER_ROLES
from qedflow.core.context.documents import Document, Kind
from qedflow.core.errors import LiteratureUnavailableError
from qedflow.core.frozen import sha256
from qedflow.core.gate.sources import Paper
from qedflow.serving.client.call import Call
from qedflow.tasks.desk import Desk
from qedflow.tasks.toolbox import READ, READ_CONTEXT

_WITHOUT_THE_PROBLEM = ("source", "recall", "back_translate")
_SHORTEST_OPENING = 2000
_MOST_PAPERS_NAMED = 40


async def with_context(desk: Desk, call: Call) -> Call:
    """The last message gains whatever the conversation has not been shown in its present form."""
    request, context = call.request, desk.recorder.state.context
    if request.role in _WITHOUT_THE_PROBLEM:
        return call
    blocks, images, is_worker = [], [], request.role in WORKER_ROLES
    figures = desk.problem.figures
    if version := _unseen(request, "figures", [figure.digest for figure in figures]):
        blocks.append(desk.prompt("figures", version=version, figures=figures))
        images += [Image(media_type=it.media_type, sha256=sha256(it.data), data=it.data) for it in figures]
    # The clauses are quoted from the statement alone.
    if request.role != "clauses" and (version := _unseen(request, "granted", context.premises)):
        blocks.append(desk.prompt("granted", version=version, premises=context.premises, worker=is_worker))
    if is_worker:
        has_folder = READ in request.tools and desk.settings.literature.papers is not None
        named = [f"{it.name} {it.kind} {it.text}" for it in context.documents] + ["folder"] * has_folder
        if version := _unseen(request, "context", named):
            blocks.append(await _context_block(desk, call, version, has_folder))
            shown = {image.sha256 for message in request.messages for image in message.images}
            fresh = (it for it in context.documents if it.kind is Kind.FIGURE and it.text not in shown)
            images += [Image(media_type=it.media_type, sha256=it.text) for it in fresh]
    if not blocks:
        return call
    *earlier, last = request.messages
    opened = Message(role="user", content="\n\n".join((*blocks, last.content)), images=tuple(images))
    size = call.prompt_tokens and call.prompt_tokens + opened.estimated_tokens - last.estimated_tokens
    request = request.model_copy(update={"messages": (*earlier, opened)})
    return replace(call, request=request, prompt_tokens=size)


def _unseen(request: Request, tag: str, parts: Sequence[str]) -> str | None:
    """The version to show, unless it is the last that was shown. That nothing is left is shown too."""
    version = sha256(repr(list(parts)))[:8] if parts else "none"
    told = "".join(message.content for message in request.messages[:-1] if message.role == "user")
    return None if version == ["none", *re.findall(rf'<{tag} version="(\w+)">', told)][-1] else version


async def _context_block(desk: Desk, call: Call, version: str, has_folder: bool) -> str:
    settings, documents = desk.settings.context, desk.recorder.state.context.documents
    has_tools = READ_CONTEXT in call.request.tools
    await desk.client.capacity(call.endpoint)  # Asking for it also tells the length of the model's context.
    # One character for each token of context fills about a third of it.
    window = desk.client.context_limit(call.endpoint) or settings.history_tokens
    room = min(settings.shown_characters if has_tools else settings.history_tokens, window)
    texts = {}
    readable = [it for it in documents if it.kind is not Kind.FIGURE]
    for left, document in enumerate(_in_order_of_need(readable)):
        size = document.characters
        if size > room:
            size = 0 if has_tools else min(room, max(room // (len(readable) - left), _SHORTEST_OPENING))
        if size == document.characters or size >= _SHORTEST_OPENING:
            texts[document.name] = desk.journal.text(document.text)[:size]
            room -= size
    papers: Sequence[Paper] = ()
    if has_folder and desk.literature is not None:
        with suppress(LiteratureUnavailableError):
            papers = await desk.literature.own_papers()
    return desk.prompt(
        "context",
        version=version,
        documents=documents,
        texts=texts,
        reach="tools" if has_tools else "",
        has_folder=has_folder,
        papers=papers[:_MOST_PAPERS_NAMED],
        more_papers=max(0, len(papers) - _MOST_PAPERS_NAMED),
    )


def _in_order_of_need(documents: Sequence[Document]) -> list[Document]:
    """Notes before papers, and of each the shortest first, so that most are shown whole."""
    return sorted(documents, key=lambda it: (it.kind is Kind.PAPER, it.characters))


def agent_context(desk: Desk) -> tuple[str, dict[str, bytes]]:
    """What opens an outside agent's task, and the files of its folder ``context``."""
    context, files, documents = desk.recorder.state.context, dict[str, bytes](), []

    def file_name(name: str, media_type: str) -> str:
        plain = re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII)[-80:]
        suffix = f".{media_type.partition('/')[2] or 'txt'}"
        is_fit = plain.endswith(suffix) or (not media_type and plain.endswith((".tex", ".md")))
        return f"{len(files) + 1:02d}-{plain}{'' if is_fit else suffix}"

    figures = []
    for figure in desk.problem.figures:
        files[name := file_name(figure.name, figure.media_type)] = b64decode(figure.data)
        figures.append(figure.model_copy(update={"name": f"{figure.name}, in the file context/{name}"}))
    for document in context.documents:
        text, name = desk.journal.text(document.text), file_name(document.name, document.media_type)
        files[name] = b64decode(text) if document.kind is Kind.FIGURE else text.encode()
        documents.append(document.model_copy(update={"name": f"context/{name}"}))
    listing = {"texts": {}, "reach": "files", "has_folder": False, "papers": (), "more_papers": 0}
    blocks = (
        figures and desk.prompt("figures", version="files", figures=figures),
        context.premises and desk.prompt("granted", version="files", premises=context.premises, worker=True),
        documents and desk.prompt("context", version="files", documents=documents, **listing),
    )
    return "".join(f"{block}\n\n" for block in blocks if block), files
