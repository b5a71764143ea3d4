"""Ask one question of each picture, clip and page of some files."""

import asyncio
import sys
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from tqdm import tqdm

from foveal.errors import BatchError, EngineError, RequestError, quoted
from foveal.inputs.conversation import Conversation, Message
from foveal.inputs.prompt import Prompt, tenant_of
from foveal.media.config import MediaConfig
from foveal.media.content import Document
from foveal.media.documents import DocumentOptions
from foveal.media.item import MediaPart, modality_of
from foveal.pipeline.pipeline import Pipeline
from foveal.pipeline.startup import start_pipeline
from foveal.runtime.admission import Admission
from foveal.runtime.fork_server import ForkServer
from foveal.runtime.tasks import cancel_on_signals, first_of, gather_in_order
from foveal.tools.batch.folders import InputFile
from foveal.tools.batch.table import Table
from foveal.tools.suffixes import kind_by_suffix
from foveal_shared.config import EngineConfig
from foveal_shared.constraints import Grammar
from foveal_shared.sampling import RepetitionDetection

_FILE = "the file"  # in errors and warnings, in place of a request's field
_AT_ONCE_ON_A_CPU = 8  # more would finish no sooner, and an interruption would lose them all
_LOOPS = RepetitionDetection(max_pattern_size=512, min_pattern_size=32, min_count=8)
_CUT_OFF = {
    "length": "the answer was cut off (--max-tokens)",
    "repetition": "the answer began to repeat itself",
}


class Question(Struct, frozen=True):
    text: str
    grammar: Grammar | None
    max_tokens: int


class _Task(NamedTuple):
    file: InputFile
    part: MediaPart
    page: int | None
    pages: int


async def ask_all(
    config: EngineConfig,
    media: MediaConfig,
    fork_server: ForkServer,
    question: Question,
    files: Sequence[InputFile],
    table: Table,
) -> None:
    """Add the rows that the table lacks. A lost engine raises `StartError`, and a signal `CancelledError`."""
    cancel_on_signals()
    async with start_pipeline(config, media, Admission(), fork_server=fork_server) as pipeline:
        at_once = min(config.max_num_seqs, _AT_ONCE_ON_A_CPU if pipeline.backend.is_on_cpu else sys.maxsize)
        with tqdm(
            total=len(table.rows) + len(files), initial=len(table.rows), desc="Answered", unit="row"
        ) as bar:
            tasks, turn = _tasks(pipeline, files, table, bar), asyncio.Lock()

            async def work() -> None:
                while True:
                    async with turn:
                        task = await anext(tasks, None)
                    if task is None:
                        return
                    table.add(task.file, task.page, *await _ask(pipeline, question, task), task.pages)
                    bar.update()

            async def work_together() -> None:
                await gather_in_order(work() for _ in range(at_once))

            await first_of(pipeline.backend.lost(), work_together())


async def _tasks(
    pipeline: Pipeline, files: Sequence[InputFile], table: Table, bar: "tqdm[Any]"
) -> AsyncIterator[_Task]:
    """Read each file once, when its turn has come. Only then are its pages known."""
    for file in files:
        try:
            tasks = [task for task in await _tasks_of(pipeline, file) if not table.has(file, task.page)]
        except (RequestError, EngineError) as error:
            table.add(file, None, None, str(error), 1)
            bar.update()
            continue
        bar.total = (bar.total or 0) + len(tasks) - 1
        for task in tasks:
            yield task


async def _tasks_of(pipeline: Pipeline, file: InputFile) -> list[_Task]:
    kind = kind_by_suffix(file.name) or "document"
    part = MediaPart(modality_of(kind), file.path, _FILE, None, is_document=kind == "document")
    part = pipeline.options.settle(part, [])
    with pipeline.admission.reserve() as reservation:
        ((_, content, header),) = await pipeline.planner.identify([part], tenant_of(b"", None), reservation)
    part, options = replace(part, source=content), part.document_options
    if not (isinstance(header, Document) and header.pages and isinstance(options, DocumentOptions)):
        return [_Task(file, part, None, 1)]
    pages = [index + 1 for index in options.chosen(len(header.pages), _FILE)]
    parts = (replace(part, document_options=replace(options, ranges=((page, page),))) for page in pages)
    return [_Task(file, one, page, len(pages)) for one, page in zip(parts, pages, strict=True)]


async def _ask(pipeline: Pipeline, question: Question, task: _Task) -> tuple[str | None, str | None]:
    """Return the answer and the error. One that was cut off has both."""
    prompt = Prompt(Conversation((Message("user", (task.part, question.text)),)), "--prompt", None)
    limits = {
        "max_tokens": question.max_tokens,
        "constraint": question.grammar,
        "repetition_detection": _LOOPS,
    }
    params = replace(pipeline.checkpoint.sampling, temperature=0, **limits)
    try:
        with pipeline.admission.reserve() as reservation:
            async with pipeline.generate(reservation, [prompt], params) as generation:
                outputs = [output async for output in generation]
    except (RequestError, EngineError) as error:
        if question.grammar and error.param == question.grammar.field:
            raise BatchError(str(error)) from error
        return None, str(error)
    for warning in generation.choices[0].prompt.warnings:
        tqdm.write(f"warning: {quoted(task.file.name, 300)}{warning.removeprefix(_FILE)}", sys.stderr)
    answer = "".join(delta.text for output in outputs for delta in output.deltas if delta.kind == "text")
    return answer.strip(), _CUT_OFF.get(outputs[-1].finish_reason or "")
