"""Judges an error that the runtime survived by the request that caused it, as well as its text."""

import re

from tunefleet_protocol.diagnosis.evidence import diagnose
from tunefleet_protocol.report import Blame, Kind
from tunefleet_protocol.session.functions import (
    LOAD_MODULE,
    TIME_EVALUATOR,
    UPLOAD,
)
from tunefleet_protocol.session.packets import Head
from tunefleet_protocol.status import Facts

from ...worker.machines import machine_named, mismatch_in_upload
from ..verdict import Problem
from .handles import HandleTable

_WRONG_COUNT = re.compile(r"expects \d+ arguments|number of arguments|not enough argument")
_PLAIN_NAME = re.compile(r"(?!\.\.?$)[\w .+-]{1,200}", re.ASCII)
_NO_TEXT = (
    "the runtime raised an error with no text, as TVM's Python server does from 0.14 to 0.20; "
    "--python keeps the text"
)


def judge_failed_request(request: Head, text: str, handles: HandleTable, facts: Facts) -> Problem:
    problem = _judge_text(text)
    function, file = handles.function_and_file(request)
    unexplained = problem.kind is Kind.RUNTIME_ERROR and problem.blame is not Blame.DEVICE
    if function == TIME_EVALUATOR and _WRONG_COUNT.search(text):
        message = "the device's time evaluator is of another TVM release than the client"
        return Problem(Kind.VERSION_MISMATCH, f"{message}: {problem.message}")
    if function == UPLOAD and unexplained and _PLAIN_NAME.fullmatch(file):
        hint = "Check the server's work folder, or move it with `--work-dir`."
        message = f"the device cannot store {file}: {problem.message}"
        return Problem(Kind.RUNTIME_ERROR, message, Blame.DEVICE, hint)
    if function == LOAD_MODULE:
        if obstacle := _obstacle_to_loading(file, handles.upload_start(file), facts):
            return obstacle
        if unexplained:
            return Problem(Kind.BAD_MODULE, f"cannot load {file}: {problem.message}")
    return problem


def _judge_text(text: str) -> Problem:
    if finding := diagnose(text):
        return Problem(finding.kind, finding.line, finding.blame, finding.hint)
    # A traceback's frames are indented; the first line after them is the error itself.
    lines = [line for line in text.splitlines() if line.strip()]
    said = [line for line in lines if not line.startswith((" ", "Traceback", "Stack trace"))]
    return Problem(Kind.RUNTIME_ERROR, (said or lines or [_NO_TEXT])[0])


def _obstacle_to_loading(file: str, start: bytes | None, facts: Facts) -> Problem | None:
    if start is None:
        return None
    if foreign := mismatch_in_upload(file, start, machine_named(facts.arch)):
        return Problem(Kind.BAD_MODULE, foreign)
    if facts.can_link is False and file.endswith((".tar", ".o")):
        message = f"cannot link {file}: this device has no C++ compiler"
        hint = "Install g++ on the device, or export the module as a `.so`."
        return Problem(Kind.BAD_MODULE, message, Blame.DEVICE, hint)
    return None
