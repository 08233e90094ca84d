"""`record`, the file that it writes, and `check --calls`."""

import codecs
import json
import struct
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from conftest import script_statuses, torchparity
from hypothesis import given, settings
from hypothesis import strategies as st

from torchparity.calls.build import build_arguments, build_tensors
from torchparity.errors import TorchparityError
from torchparity.files import without_folders
from torchparity.live.recording.recorder import Recorder
from torchparity.live.recording.spool import MOST_STRUCTURES, gather
from torchparity.live.sketches import sketch
from torchparity.live.torch_internals import Tap
from torchparity.planning.filling import Unusable, fill
from torchparity.sources import recording as file
from torchparity.sources.stacks import Stacks

pytestmark = pytest.mark.xdist_group("recording")

LIBRARY = """
import torch
@torch.library.custom_op("mylib::shifted", mutates_args=())
def shifted(x: torch.Tensor, by: float) -> torch.Tensor:
    return x + by
"""
PROGRAM = """
import os, subprocess, sys, threading, torch, mylib
torch.manual_seed(0)
weight = torch.nn.Parameter(torch.randn(5, 3, 3, 3))
x = torch.randn(2, 3, 75, 75)
pooled = torch.nn.functional.max_pool2d(torch.conv2d(x, weight), 2)  # forward
pooled.square().mean().backward()  # backward
mylib.shifted(torch.tensor([31337.125, 2.0]), 0.5)  # custom
torch.nn.functional.embedding(torch.tensor([48611]), torch.zeros(50000, 2))
torch.tensor([987654321]) + 1
thread = threading.Thread(target=lambda: torch.ones(3).cumsum(0))
thread.start(), thread.join()
if (child := os.fork()) == 0:
    torch.ones(3).flip(0)
    os._exit(0)
os.waitpid(child, 0)
subprocess.run([sys.executable, "-c", "import torch; torch.ones(3).roll(1)"], check=True)
print("checksum", weight.grad.sum().item(), torch.rand(1).item(), os.environ.get("FROM_SITECUSTOMIZE"))
"""
# Wrong only at the size that the program uses, which no variation reaches.
BACKEND = """
import torch, mylib
def run(op, args, kwargs):
    result = op(*args, **kwargs)
    if op is torch.ops.aten.max_pool2d_with_indices_backward.default and args[1].shape[-2:] == (73, 73):
        return result * 2
    if op is torch.ops.mylib.shifted.default and args[0].storage_offset():
        return torch.zeros_like(result)
    return result
"""


def load_recorded(path):
    """A recording's calls by operator, with made-up values."""
    calls = {}
    for op, entries in file.read_recording(path).calls.items():
        for entry in entries:
            with suppress(Unusable):
                call = fill(entry)
                calls.setdefault(op, []).append(call)
    return calls


def site(mark):
    return f"train.py:{next(n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith(f'# {mark}'))}"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    for name, text in {"train.py": PROGRAM, "mylib.py": LIBRARY, "backend.py": BACKEND}.items():
        (folder / name).write_text(text)
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text("import os; os.environ['FROM_SITECUSTOMIZE'] = 'kept'")
    env = {"PYTHONPATH": ":".join([str(folder / "site"), *filter(None, sys.path)]), "OMP_NUM_THREADS": "1"}
    run = torchparity("record", "-o", "model.calls", "--", sys.executable, "train.py", cwd=folder, env=env)
    assert run.status == 0, run.output
    return folder / "model.calls", run.output


def test_the_program_runs_as_it_would(recorded):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(5, 3, 3, 3))
    torch.nn.functional.max_pool2d(torch.conv2d(torch.randn(2, 3, 75, 75), weight), 2).square().mean().backward()
    assert recorded[1].splitlines()[0] == f"checksum {weight.grad.sum().item()} {torch.rand(1).item()} kept"
    assert len(recorded[1].splitlines()) == 2


def test_threads_children_and_backward_calls_are_recorded_with_their_lines(recorded):
    calls = file.read_recording(recorded[0]).calls
    assert {"aten.cumsum.default", "aten.flip.default", "aten.roll.default"} <= calls.keys()
    assert calls["mylib.shifted.default"][0]["sites"] == [site("custom")]
    assert calls["aten.convolution_backward.default"][0]["sites"] == [site("forward"), site("backward")]


def test_a_recording_has_no_tensor_contents(recorded):
    content = recorded[0].read_bytes()
    assert not [
        secret for secret in (b"31337", b"48611", b"987654321", struct.pack("f", 31337.125)) if secret in content
    ]
    assert content.count(b'"data":') == content.count(b'"data":""') > 0


def test_findings_point_at_the_lines_that_made_the_calls(recorded):
    options = "--calls", recorded[0], "--effort", "quick", "--jobs", "1", "--import", "mylib.py"
    ops = "max_pool2d_with_indices_backward,mylib.shifted,aten.embedding.default"
    run = torchparity("check", "backend.py:run", *options, "--op", ops, cwd=recorded[0].parent)
    assert run.status == 1
    assert [(f["op"], f["as_recorded"], f["sites"]) for f in run.findings] == [
        ("aten.max_pool2d_with_indices_backward.default", True, [site("forward"), site("backward")]),
        ("mylib.shifted.default", False, [site("custom")]),
    ]
    assert set(script_statuses([run.script(finding) for finding in run.findings]).values()) == {1}
    assert not any("recorded" in reason for counts in run.results["ops"].values() for reason in counts["not_checked"])


def test_a_custom_operator_without_its_import_is_listed(recorded, check):
    run = check("cpu", "--calls", recorded[0], "--op", "mylib.shifted,roll", "--effort", "quick", "--jobs", "1")
    assert run.status == 0
    assert run.results["ops"].keys() == {"mylib.shifted.default", "aten.roll.default"}
    assert "no --import defines" in run.output


def test_what_a_dying_program_did_is_kept(tmp_path):
    source = "import os, torch; torch.ones(2).sin(); os.kill(os.getpid(), 9)"
    run = torchparity("record", "-o", "dead.calls", "--", sys.executable, "-c", source, cwd=tmp_path)
    assert run.status == 128 + 9
    assert "aten.sin.default" in load_recorded(tmp_path / "dead.calls")


@pytest.mark.parametrize(
    ("output", "program", "status", "message"),
    [
        ("a.calls", ["sh", "-c", "exit 7"], 7, "Nothing was recorded"),
        ("a.calls", ["true"], 2, "imports torch"),
        ("a.calls", ["./train.py"], 2, "Try: python ./train.py"),
        ("train.py", ["true"], 2, "not a recording, so it stays"),
        ("train.py/a.calls", ["true"], 2, "Cannot write the recording"),
    ],
)
def test_bad_commands_lose_nothing(tmp_path, output, program, status, message):
    (tmp_path / "train.py").write_text("print(1)")
    run = torchparity("record", "-o", output, "--", *program, cwd=tmp_path)
    assert (run.status, message in run.output) == (status, True), run.output
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"train.py": "print(1)"}


def record_here(folder, program):
    folder.mkdir(exist_ok=True)
    with Tap(Recorder(folder, str(folder))):
        program()
    file.write_recording(folder / "a.calls", gather(folder))
    return folder / "a.calls"


def test_a_recording_holds_no_absolute_path(tmp_path):
    private = tmp_path / "alice's files"
    (private / "package").mkdir(parents=True)
    (private / "package" / "__init__.py").touch()
    (private / "weights.bin").write_bytes(bytes(8))
    places = [
        private / "package/layers.py",
        tmp_path / "run/../alice's files/loose.py",
        f"<graph> from {private}/fx.py",
    ]

    def program():
        for size, place in enumerate(places):
            exec(compile(f"torch.ones({size})", place, "exec"))
        torch.from_file(str(private / "weights.bin"), size=2)

    path = record_here(tmp_path / "run", program)
    assert b"alice" not in path.read_bytes() and b'"/' not in path.read_bytes()
    calls = file.read_recording(path).calls
    sites = [entry["sites"][0] for entry in calls["aten.ones.default"]]
    assert sites == ["package/layers.py:1", "loose.py:1", "<graph> from fx.py:1"]
    assert calls["aten.from_file.default"][0]["args"]["filename"] == "weights.bin"


@pytest.mark.parametrize(("root", "name"), [("/home/al", "src/a.py"), ("/", "a.py"), ("/home/a", "a.py")])
def test_a_frames_short_name(root, name):
    stacks = Stacks(root)
    (path, _, _), *_ = eval(compile("stacks.current()", "/home/al/src/a.py", "eval"))
    assert stacks.short_name(path) == name


@pytest.mark.parametrize("text", ["/", "//", "a / b", "(a+b)/c", "bij,bjk->bik", "src/train.py:3", "<string>:1"])
def test_other_slashes_stay(text):
    assert without_folders(text) == text


@pytest.mark.parametrize(
    "saved",
    [
        lambda content: codecs.BOM_UTF8 + content,
        lambda content: content.replace(b"\n", b"\r\n"),
        lambda content: content + b" \n\n",
        lambda content: content.rstrip(),
        lambda content: codecs.BOM_UTF8 + b"\r\n" + content.rstrip().replace(b"\n", b"\r\n\r\n"),
    ],
)
def test_a_recording_as_an_editor_saves_it(recorded, tmp_path, saved):
    content, path = saved(recorded[0].read_bytes()), tmp_path / "saved.calls"
    path.write_bytes(content)
    assert file.is_recording(path) and file.read_recording(path) == file.read_recording(recorded[0])
    for end in range(0, len(content.rstrip()), 97):
        path.write_bytes(content[:end])
        with pytest.raises(TorchparityError, match=r"truncated|empty"):
            file.read_recording(path)


def test_the_size_does_not_grow_with_the_steps(tmp_path):
    def train(steps):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 3)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(steps):
            model(torch.ones(step + 1, 4)).sum().backward()
            optimizer.step()

    train(1)  # its imports make calls of their own
    few, many = (record_here(tmp_path / str(n), lambda n=n: train(n)) for n in (40, 200))
    assert file.read_recording(few).size == file.read_recording(many).size
    assert len(load_recorded(many)["aten.addmm.default"]) == MOST_STRUCTURES


def test_made_up_values_keep_calls_valid(tmp_path):
    def program():
        x, mask = torch.randn(6, 300), torch.rand(6, 300) < 0.3
        x[mask] = torch.ones(int(mask.sum()))
        x.masked_scatter(mask, torch.ones(int(mask.sum())))
        x[torch.tensor([-1, 2]), torch.tensor([299, 0])]
        x.repeat_interleave(torch.tensor([1, 0, 2, 0, 0, 3]), dim=0, output_size=6)
        torch.nn.functional.embedding_bag(torch.tensor([5, 1, 2, 0]), x, torch.tensor([0, 3]))
        torch.nn.functional.nll_loss(x, torch.tensor([0, -100, 299, 4, 5, 6]))
        torch.bernoulli(x.sigmoid())
        torch.arange(5) // torch.tensor([3, 3, 1, 2, 9])

    calls = load_recorded(record_here(tmp_path, program))
    for call in (call for group in calls.values() for call in group):
        args, kwargs = build_arguments(call, build_tensors(call), torch.device("cpu"))
        call.signature.operator(*args, **kwargs)
    assert -100 in calls["aten.nll_loss_forward.default"][0].get("target").values
    assert {"aten.index_put_.default", "aten.masked_scatter.default", "aten.bernoulli.default"} <= calls.keys()


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.randoms(), st.integers(0, 100), st.booleans())
def test_a_sketch_keeps_layouts_and_shared_storage(shape, rng, offset, shared):
    def view(base):
        strides = [rng.choice((0, 1, 2, 5, 11)) for _ in shape]
        return base.as_strided(shape, strides, offset)

    storage = torch.zeros(400)
    first, second = view(storage), view(storage if shared else storage.clone())
    rebuilt = build_tensors(fill(json.loads(json.dumps(sketch("aten.add.Tensor", (first, second), {})))))
    for old, new in zip((first, second), rebuilt):
        assert (old.shape, old.stride(), old.storage_offset()) == (new.shape, new.stride(), new.storage_offset())
    assert (rebuilt[0].data_ptr() == rebuilt[1].data_ptr()) == shared


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-30], "truncated"),
        (lambda content: content[:10], "truncated"),
        (lambda content: content[: content.rindex(b"\n", 0, -1) + 1], "truncated: it has"),
        (lambda content: b"", "empty"),
        (lambda content: b"\x80\x04\x95 a pickle", "not a recording"),
        (lambda content: content.replace(b'"format":1', b'"format":2'), "newer format 2"),
        (lambda content: content + bytes(file.MOST_BYTES), "at most 64 MiB"),
        (lambda content: content.replace(b"aten.flip.default", b"aten.flip.default;print(1)"), "not an operator name"),
        (lambda content: content.replace(b'"hints":[', b'"hints":' + b"[" * 9999), "damaged at line 2"),
        (lambda content: content.replace(b'"args":{', b'"args":{"a":' + b"[" * 700 + b"]" * 700 + b","), "too deeply"),
    ],
)
def test_a_bad_recording_names_its_fault(recorded, tmp_path, damage, message):
    (tmp_path / "bad.calls").write_bytes(damage(recorded[0].read_bytes()))
    with pytest.raises(TorchparityError, match=message):
        load_recorded(tmp_path / "bad.calls")


@settings(max_examples=60)
@given(st.data())
def test_any_changed_field_is_refused_or_left_out(recorded, tmp_path_factory, data):
    header, *lines = recorded[0].read_text().splitlines()
    entry = inner = json.loads(data.draw(st.sampled_from(lines)))
    while True:
        key = data.draw(st.sampled_from(list(inner) if isinstance(inner, dict) else range(len(inner))))
        if not (isinstance(inner[key], dict | list) and inner[key] and data.draw(st.integers(0, 4))):
            break
        inner = inner[key]
    inner[key] = data.draw(st.sampled_from([None, -1, 1.5, "x", [], [[1]], {}, {"torch": "load"}, 10**30, True]))
    path = tmp_path_factory.getbasetemp() / "changed.calls"
    path.write_text(f"{json.dumps(json.loads(header) | {'calls': 1})}\n{json.dumps(entry)}\n")
    try:
        assert load_recorded(path).keys() <= {entry["op"]}
    except TorchparityError as error:
        assert "damaged at line 2" in str(error)


def test_text_in_a_recording_stays_text(tmp_path, check, backend):
    text = "tanh'); open('made', 'w') #\n\x1b[2J"
    tensor = sketch("aten.gelu.default", (torch.ones(3),), {"approximate": "tanh"})
    reading = {"op": "aten.from_file.default", "args": {"filename": "made", "shared": True, "size": 1}, "hints": []}
    odd = tensor | {"args": tensor["args"] | {"approximate": text}}
    calls = {"aten.gelu.default": [tensor | {"sites": [text]}, odd | {"sites": []}]}
    calls["aten.from_file.default"] = [reading | {"sites": []}]
    file.write_recording(tmp_path / "a.calls", file.Recording(text, calls, {}))
    run = check(backend("return op(*args, **kwargs) + 1"), "--calls", "a.calls", "--effort", "quick", "--jobs", "1")
    assert run.findings[0]["sites"] == [text] and "\x1b" not in run.output
    assert run.results["ops"]["aten.from_file.default"]["not_checked"] == {"it has side effects": 1}
    assert subprocess.run([sys.executable, run.script(run.findings[0])], cwd=tmp_path).returncode == 1
    assert not (tmp_path / "made").exists()
