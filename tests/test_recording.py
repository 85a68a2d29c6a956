from pathlib import Path

import pytest
from made_up import Machine

from stepwatch import _format as fmt
from stepwatch._errors import InputError
from stepwatch._read.recording import read_recording
from stepwatch._render.terminal import as_text
from stepwatch._report.load import load

SAMPLES = Path(__file__).parent / "formats"


def test_there_is_a_sample_of_every_format_and_it_opens_whole():
    for version in range(1, fmt.VERSION + 1):
        report = load([SAMPLES / f"v{version}.stepwatch"])
        assert (report.steps, report.notices, report.findings[0].kind) == (80, [], "sync-stall")
        assert report.findings[0].place.code == "total += loss.item()"


def test_a_recording_cut_at_every_offset_gives_its_whole_chunks_or_a_refusal(tmp_path):
    data, path, steps = (SAMPLES / "v1.stepwatch").read_bytes(), tmp_path / "cut.stepwatch", []
    ends = [fmt.FILE_HEADER.size]
    while ends[-1] < len(data):
        ends.append(ends[-1] + fmt.CHUNK_HEADER.size + fmt.CHUNK_HEADER.unpack_from(data, ends[-1])[1])
    for size in range(len(data) + 1):
        with path.open("ab") as file:
            file.write(data[file.tell() : size])
        try:
            cut = read_recording(path)
        except InputError as error:
            assert "\n" not in str(error) and not steps
            continue
        content = (cut.marks.shape, cut.events.shape, cut.samples.shape, sum(map(len, cut.notes.values())))
        if size in ends:
            whole = content
            steps.append(load([path]).steps or 0)
        assert content == whole and bool(cut.notices) == (size not in ends)
    assert steps == sorted(steps) and steps[-1] == 80 and len(set(steps)) > 2


def test_damage_in_the_middle_is_stated(tmp_path):
    data = bytearray((SAMPLES / "v1.stepwatch").read_bytes())
    data[len(data) * 3 // 4] ^= 0xFF
    (tmp_path / "damaged.stepwatch").write_bytes(data)
    assert "damaged" in load([tmp_path / "damaged.stepwatch"]).notices[0]


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "new.stepwatch").write_bytes(fmt.FILE_HEADER.pack(fmt.MAGIC, fmt.VERSION + 1))
    with pytest.raises(InputError, match=f"uses format {fmt.VERSION + 1}.*Upgrade"):
        load([tmp_path])


def test_the_environment_is_not_recorded(space):
    space.write("import os\ntoken = os.environ['SECRET']\nimport torch", prelude="")
    space.stepwatch("run", "--out", "run", "train.py", env={"SECRET": "hunter2"})
    notes = str(read_recording(next((space.folder / "run").iterdir())).notes)
    assert "os.environ" in notes and "hunter2" not in notes


def test_source_text_cannot_control_the_terminal(tmp_path):
    machine = Machine()
    machine.notes[1]["source"] = machine.notes[1]["source"].replace("model(x)", "model(x)  # \x1b[2J [red]:smile:")
    for _ in range(10):
        machine.step(forward=50)
    text = as_text(load([machine.save(tmp_path / "a.stepwatch")]))
    assert "?[2J [red]:smile:" in text and "\x1b" not in text
