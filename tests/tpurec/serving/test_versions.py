"""Following a folder of numbered versions."""

import gc
import shutil
import weakref

import pytest
from served import BAD_CELL, Fake, infer, load_fake, on_a_thread, tensor

from tpurec.serving.service import Service
from tpurec.serving.versions import Watcher


def put(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(str(text))


def watch(folder, load=load_fake):
    """Returns a function that looks so many times, and gives the served number and factor."""
    service = Service()
    watcher = Watcher(service, str(folder), load)
    watcher.load_first()

    def look(times=2):
        for _ in range(times):
            watcher.poll()
        number, model = service.find("model")
        return number, model.factor

    look.service = service
    return look


def test_the_highest_version_that_loads_is_served(tmp_path, capsys):
    for name, text in {"9": 9, "10": 10, "11": "{", ".12.partial": 12, "notes": 13}.items():
        put(tmp_path / name, text)
    assert watch(tmp_path)() == ("10", 10)
    assert capsys.readouterr().err.count("Cannot load version 11") == 1


def test_a_version_is_left_alone_while_it_changes(tmp_path, capsys):
    put(tmp_path / "1", 1)
    look = watch(tmp_path)
    for text in ("2", "22", "222"):
        put(tmp_path / "2", text)
        assert look(1) == ("1", 1)
    assert look(1) == ("2", 222)
    assert "Cannot" not in capsys.readouterr().err


def test_a_damaged_version_is_named_once_and_tried_again_when_it_changes(tmp_path, capsys):
    put(tmp_path / "1", 1)
    look = watch(tmp_path)
    put(tmp_path / "3", "{")
    assert look(5) == ("1", 1)
    put(tmp_path / "2", 2)
    assert look() == ("2", 2)
    assert capsys.readouterr().err.count(f"3 from {tmp_path / '3'}, so version") == 1
    put(tmp_path / "3", 33)
    assert look() == ("3", 33)


def test_a_version_that_changes_during_its_load_is_not_served(tmp_path):
    def load(path):
        model = load_fake(path)
        if model.factor == 2:
            put(tmp_path / "2", 22)
        return model

    put(tmp_path / "1", 1)
    look = watch(tmp_path, load)
    put(tmp_path / "2", 2)
    assert look() == ("1", 1)
    assert look() == ("2", 22)


def test_removing_a_version_rolls_back_and_a_lost_folder_stops_nothing(tmp_path, capsys):
    put(tmp_path / "1", 1)
    look = watch(tmp_path)
    put(tmp_path / "2", 2)
    assert look() == ("2", 2)
    shutil.rmtree(tmp_path / "2")
    assert look() == ("1", 1)
    put(tmp_path / "1", 11)
    assert look() == ("1", 11)
    shutil.rmtree(tmp_path)
    assert look(3) == ("1", 11)
    assert capsys.readouterr().err.count("Cannot read") == 1


def test_an_old_version_is_freed_even_if_it_is_in_a_cycle(tmp_path):
    def load(path):
        model = load_fake(path)
        model.itself = model
        return model

    put(tmp_path / "1", 1)
    look = watch(tmp_path, load)
    old = weakref.ref(look.service.find("model").model)
    gc.collect()  # which moves it to the oldest generation
    with on_a_thread(look.service) as (port, _):
        assert [infer(port, tensor(data=[x]))[0] for x in (1, BAD_CELL)] == [200, 400]
        put(tmp_path / "2", 2)
        assert look(3) == ("2", 2) and old() is None


def test_there_must_be_something_to_serve(tmp_path):
    with pytest.raises(ValueError, match="does not exist"):
        watch(tmp_path / "absent")
    with pytest.raises(ValueError, match="holds no model"):
        watch(tmp_path)
    put(tmp_path / "1", "{")
    with pytest.raises(ValueError, match=r"No version in .* can be loaded"):
        watch(tmp_path)
    put(tmp_path, 5)
    assert watch(tmp_path, lambda path: Fake(5))(0) == ("1", 5)
