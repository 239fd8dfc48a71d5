"""The files of `--item-vectors`, as users save them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tpurec.training.next_item.catalogue import Catalogue
from tpurec.training.next_item.events import id_keys
from tpurec.training.semantic.vectors import FileVectors

VECTORS = {"12": [0.5, -1.25], "b": [2.0, 0.75], "é": [0.0, 3.5]}
ROWS = "12,0.5,-1.25\nb,2,0.75\né,0,3.5\n"


def read(path):
    keys = id_keys(ids := pa.array(list(VECTORS), pa.large_string()))
    order = np.argsort(keys)
    items = Catalogue(keys[order], ids.take(order), np.ones(3))
    found = FileVectors(str(path), "song").of(items).tolist()
    return dict(zip(items.ids.to_pylist(), found, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        f"song,x,y\n{ROWS}",
        f"Vectors of 1 March\n\nItem ID,X,Y\n{ROWS}\n\nother,1,1\nb,2,0.75\n",
        ROWS,
        ROWS.replace(",", " "),
        f"ID,0,1\n{ROWS}".replace(",", ";").replace(".", ","),
        ",x,y,song\n0,0.5,-1.25,12.0\n1,2,0.75,b\n2,0,3.5,é\n",
        "Unnamed: 0.1,level_0,id,song,x,y\n" + "".join(f"7,8,9,{x}\n" for x in ROWS.split()),
        'song,title,price,vector\n12,A b,9,"[0.5, -1.25]"\nb,C,8,[2. 0.75]\né,D e,7,0|3.5\n',
    ],
)
def test_text_gives_the_same_vectors_however_it_is_saved(tmp_path, text):
    (path := tmp_path / "vectors.csv").write_text(text)
    assert read(path) == VECTORS


def test_parquet_may_have_lists_or_columns(tmp_path):
    path, frame = tmp_path / "vectors.parquet", pd.DataFrame(VECTORS).T.rename(columns=str)
    lists = pd.DataFrame({"item": list(VECTORS), "embedding": list(VECTORS.values()), "n": 1})
    for own in (lists, frame.rename_axis("song"), frame.reset_index(names="id").iloc[[2, 0, 1]]):
        own.to_parquet(path)
        assert read(path) == VECTORS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"name,x,y\n{ROWS}", "no column of ids. Name it song or item"),
        ("song,x,y\n12,1,2\n", "no vector for 2 of the 3 items"),
        (f"song,x,y\n{ROWS}b,2,1\n", "each item once, but found 'b'"),
        (f"song,x,y\n{ROWS}".replace("0.75", ""), "line 3, column 3: expected a whole vector"),
        (f"song,x,y\n{ROWS}".replace("0.75", "inf"), "line 3, column 3"),
        ("song,v\n12,1 2\nb,1 2 3\né,1 2 3\n", "line 2.*a list of 3 numbers"),
        ("song,v,w\n12,1 2,3 4\n", "both v and w may be the vectors"),
        ('song,x,y,plays\n12,1,2,"101,200"\n', "both plays and the columns of single numbers"),
        ("song,v,size\n12,[0.1 ... 0.2],10 20\n", "NumPy cuts long ones short"),
        ("song,price\n12,1\n", "no vectors of 2 or more numbers"),
        (f",0,1\n{ROWS}", "name the column of ids item"),
        ("song,title,x\n12,Help,1\n", "line 2, column 2.*Remove"),
    ],
)
def test_a_file_that_leaves_doubt_is_refused(tmp_path, text, message):
    Path(path := tmp_path / "vectors.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read(path)


def test_unlike_files_and_other_formats_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text(f"song,x,y\n{ROWS}")
    (tmp_path / "b.csv").write_text("song,x,y,z\nc,1,2,3\n")
    with pytest.raises(ValueError, match="has the column z"):
        read(tmp_path)
    with pytest.raises(ValueError, match="CSV or Parquet"):
        read(tmp_path / "vectors.npy")
