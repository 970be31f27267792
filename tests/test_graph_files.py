"""Graphs as people save them."""

import numpy as np
import pytest
import scipy.sparse

from stkernels.forecast import ForecastError, Series, read_graph, read_series

NAMES = ["north", "007", "12", "east gate"]
SERIES = Series(np.zeros((1, 4)), NAMES)
CHAIN = np.eye(4, k=-1)  # each sends to the next


def read(tmp_path, text, series=SERIES, **options):
    path = tmp_path / "graph.csv"
    path.write_bytes(text.encode())
    return read_graph(path, series, **options).to_dense().numpy()


@pytest.mark.parametrize(
    "text",
    [
        "from,to\n0,1\n1,2\n2,3\n",
        "from,to,cost\n0,1,310.6\n1,2,5\n2,3,0\n0,1,310.6\n",
        "\ufeff\r\n From ; To ; distance\r\n0.0;1.0;1,5\r\n\r\n1;2;2\r\n2;3;\r\n;;\r\n",
        ',target,source\n0,007,north\n1,12,7\n2,"east gate",12\n',
        "0\t1\r1\t2\r2\t3",
        "north,007\n007,12\n12,east gate\n",
    ],
)
def test_edge_lists(tmp_path, text):
    np.testing.assert_array_equal(read(tmp_path, text, directed=True), CHAIN)
    np.testing.assert_array_equal(read(tmp_path, text), CHAIN + CHAIN.T)


@pytest.mark.parametrize(
    "text",
    [
        "0,0,0,0\n1,0,0,0\n0,1,0,0\n0,0,1,0\n",
        "0;;;;\n1.0;;;0;\n;1;;;\n;;1;;\n\n",
        "0.0e+00 0 0 0 \n1.0e+00  0 0 0\n0 1 0 0\n0 0 1 0\n",
        "0,1,2,3\nFalse,False,False,False\nTrue,0,0,0\n0,TRUE,0,0\n0,0,1,0\n",
        "0,1,2,3\n0,0,0,0\n1,0,0,0\n0,1,0,0\n0,0,1,0\n",
        "007,north,12,east gate\n0,1,0,0\n0,0,0,0\n1,0,0,0\n0,0,1,0\n",
        ",north,7,12,east gate\neast gate,0,0,1,0\n7,1,0,0,0\n12,0,1,0,0\nnorth,0,0,0,0\n",
        ",north,7,12,east gate\neast gate,,,1,\n7,1,,,\n12,,1,,\nnorth,,,,\n",
    ],
)
def test_matrices(tmp_path, text):
    np.testing.assert_array_equal(read(tmp_path, text), CHAIN)


def test_only_a_column_called_weight_is_one(tmp_path):
    text = "from,to,cost,weight\n0,1,9,0.5\n0,1,9,0.25\n1,2,9,0\n"
    assert read(tmp_path, text, directed=True).sum(axis=1).tolist() == [0, 0.5, 0, 0]


def test_distances_become_weights_on_request(tmp_path):
    text = "Roads\n\nfrom;to;distance\n0;1;0,5\n1;2;2,5\n"
    weights = read(tmp_path, text, directed=True, distance_weights=True).sum(axis=1)
    np.testing.assert_allclose(weights, [0, np.exp(-0.25), np.exp(-6.25), 0], rtol=1e-6)
    with pytest.raises(ForecastError, match="a column named distance"):
        read(tmp_path, "from,to\n0,1\n", distance_weights=True)


def test_numeric_names_come_before_positions(tmp_path):
    series = Series(np.zeros((1, 4)), ["1", "2", "3", "4"])
    text = "from,to\n1,2\n2,3\n"
    assert np.argwhere(read(tmp_path, text, series, directed=True)).tolist() == [[1, 0], [2, 1]]
    with pytest.raises(ForecastError, match="0 is not a series"):
        read(tmp_path, text + "3,0\n", series)


@pytest.mark.parametrize(
    "text",
    [
        "from,to,cost\n701,702,900\n702,703,1500\n703,999,400\n",
        ",703,999,701,702\n701,0,0,0,0\n999,1,0,0,0\n702,0,0,1,0\n703,0,0,0,1\n",
        "701,702,999,703\n0,0,0,0\n1,0,0,0\n0,0,0,1\n0,1,0,0\n",
    ],
)
def test_nodes_without_data_are_left_out(tmp_path, text):
    series = Series(np.zeros((1, 3)), ["701", "702", "703"])
    with pytest.warns(UserWarning, match="no series in the data: 999$"):
        np.testing.assert_array_equal(read(tmp_path, text, series, directed=True), CHAIN[:3, :3])


def test_distance_scale_excludes_nodes_without_data(tmp_path):
    text = "from,to,distance\nnorth,007,0.5\n007,12,2.5\n12,west,9000\n"
    with pytest.warns(UserWarning, match="'west'"):
        weights = read(tmp_path, text, directed=True, distance_weights=True).sum(axis=1)
    np.testing.assert_allclose(weights, [0, np.exp(-0.25), np.exp(-6.25), 0], rtol=1e-6)


def test_arrays(tmp_path):
    np.save(tmp_path / "a.npy", CHAIN > 0)
    np.savez(tmp_path / "a.npz", adjacency=CHAIN)
    for name in "a.npy", "a.npz":
        np.testing.assert_array_equal(read_graph(tmp_path / name, SERIES).to_dense(), CHAIN)
    np.save(tmp_path / "a.npy", np.array([print]), allow_pickle=True)
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_matrix(CHAIN))
    for name, message in ("a.npy", "allow_pickle"), ("a.npz", "sparse matrix"):
        with pytest.raises(ForecastError, match=message):
            read_graph(tmp_path / name, SERIES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("from,to\n1,2\n3,4\n", "4 is not a series.*from 0 to 3"),
        ("from,to\nnorth,west\n", "'west' is not a series"),
        ("from,to\nnorth,1\n", "all by name, or .*by position"),
        ("from,to\n0,1\n2,\n", "row 3 has an empty cell"),
        ("from,to,weight\n0,1,far\n", "row 2 has 'far'"),
        ("from,to,weight\n0,1,1\n1,2,NaN\n", "row 3 has 'NaN' as an edge's weight"),
        ("from,to,weight\n0,1,0.5\n1,2,nan\n", "row 3 has 'nan' as an edge's weight"),
        ("0,0,0,0\n" * 3 + "0,NA,0,0\n", "row 4 has 'NA' as an edge's weight"),
        ("from,to\nnorth,12\nNorth,007\n", "'North' is not a series"),
        ("a,b\n0,1\n1,2\n", "'a' is not a series"),
        ("0,1,2\n1,2,3\n", "the header from,to"),
        ("0,1,0\n1,0,1\n0,1,0\n", "a matrix of 4 by 4"),
        (",0,1,2\n0,0,1,0\n1,0,0,1\n2,0,0,0\n", "a matrix of 4 by 4"),
        ("0,1,0,0\n0,0,1,0\n", "2 rows of 4 cells, but the data has 4 series"),
        ("0,0,0,0\n" * 5, "a row too many"),
        ("0,0,0,0\n" * 3 + "0,inf,0,0\n", "infinite"),
        ("", "empty"),
    ],
)
def test_a_fault_is_named(tmp_path, text, message):
    with pytest.raises(ForecastError, match=f"graph.csv: .*{message}"):
        read(tmp_path, text)


def test_three_series(tmp_path):
    three, chain = Series(np.zeros((1, 3)), list("abc")), CHAIN[:3, :3]
    for text in "0,0,0\n1,0,0\n0,1,0", "a,b,c\n0,0,0\n1,0,0\n0,1,0", "a,b\nb,c\na,b":
        np.testing.assert_array_equal(read(tmp_path, text, three, directed=True), chain)
    with pytest.raises(ForecastError, match="a matrix or 3 edges"):
        read(tmp_path, "0,1,5\n1,2,5\n2,0,5\n", three)


def test_the_shared_road_graphs(shared):
    data = shared / "data"
    ids = (data / "pems03_ids.txt").read_text().split()
    for file, series, edges in [
        ("pems08_distance.csv", Series(np.zeros((1, 170))), 548),
        ("pems03_edges.csv", Series(np.zeros((1, 358)), ids), 1093),
        ("los_adj.csv", read_series(data / "los_speed.csv"), 2833),
    ]:
        assert read_graph(data / file, series).num_edges == edges
