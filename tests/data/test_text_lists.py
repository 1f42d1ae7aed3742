import pytest

from surefoot import InputError
from surefoot.data._classes import read_classes
from surefoot.data._io.text import read_lines
from surefoot.data._segmentation.class_list import read_class_list
from tests.data import trees
from tests.data.trees import open_dataset

BLACK, RED = (0, 0, 0), (255, 0, 0)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_lines_read_the_same_however_saved(tmp_path, encoding, line_end, recwarn):
    path = tmp_path / "list.txt"
    path.write_bytes(line_end.join(["forêt \t", "", " \t", "\tred\xa0car"]).encode(encoding))
    assert [(line.number, line.text) for line in read_lines(path)] == [(1, "forêt"), (4, "red car")]
    assert len(recwarn) == (encoding in ("utf-16-le", "utf-16-be", "cp1252"))


@pytest.mark.filterwarnings("ignore:.*is not UTF-8")
def test_binary_file_is_not_taken_for_a_list(tmp_path):
    with pytest.raises(InputError, match=r"a\.png: is not"):
        read_lines(trees.save(tmp_path / "a.png", trees.stripes([0])))


def parse(folder, text):
    (folder / "classes.txt").write_text(text, encoding="utf-8")
    return [(entry.name, entry.value, entry.colour) for entry in read_class_list(folder / "classes.txt")]


@pytest.mark.parametrize(
    "text",
    [
        "0 sky\n7 red car",
        "sky 0\nred car 7",
        "0\tsky\n7\tred\tcar\n",
        "0: sky\n7: red car",
        "sky=0\nred car = 7",
        'id,name\n0,"sky"\n7,"red car"\n,',
        "sep=;\nID;Class Name;\n0;sky;\n7;red car;",
        "# my classes\n0.0 sky  # blue\n07 red car",
        "0e+00 sky\n7.00E+00 red car",
        "-1 ignore\n0 sky\n7 red car",
    ],
)
def test_class_values(tmp_path, text):
    assert parse(tmp_path, text) == [("sky", 0, None), ("red car", 7, None)]


@pytest.mark.parametrize(
    "text",
    [
        "sky 0 0 0\nred car 255 0 0",
        "0 0 0\tsky\n255 0 0\tred car",
        "name,r,g,b\nsky, 0, 0, 0\nred car, 255, 0, 0",
        "sky (0, 0, 0)\nred car [255,0,0]",
        "sky #000000\n#FF0000 red car",
        "# label:color_rgb:parts:actions\nsky:0,0,0::\nred car:255,0,0::",
    ],
)
def test_class_colours(tmp_path, text):
    assert parse(tmp_path, text) == [("sky", None, BLACK), ("red car", None, RED)]


@pytest.mark.parametrize(
    "names", [["zone 1", "zone 2"], ["sky", "road", "limit 30"], ["3d printer", "tree (dead)", "sofa, couch"]]
)
def test_numbers_and_punctuation_can_be_part_of_a_name(tmp_path, names):
    assert parse(tmp_path, "\n".join(names)) == [(name, None, None) for name in names]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("crack", "fewer than the two classes"),
        ("sky, road, car", "one class a line"),
        ("sky\nSky\nroad", "line 2: 'Sky' is also on line 1"),
        ("My classes\n0 sky\n1 road", "line 1: 'My classes' has no value"),
        ("sky 0\nroad\ncar 2", "line 2: 'road' has no value"),
        ("sky 0 0 0\nroad", "line 2: 'road' has no colour"),
        ("sky 0 0 0\nroad 0 0 256", "line 2: colour"),
        ("sky 0 0\nroad 1 1", "line 1: the numbers"),
        ("name,b,g,r\nsky,0,0,0\nroad,0,0,255", "line 1"),
        ("id,name,Remarks\n0,sky,x\n1,road,y", "(?s)line 1: .*start a title or header with #"),
        ("0 sky\n70000 road", "line 2: value 70000"),
        ("0 sky\n0 road", "line 2: value 0 already stands for 'sky'"),
    ],
)
def test_unclear_class_list_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as caught:
        open_dataset(trees.flat(tmp_path, [0, 1], classes=text))
    assert caught.value.source.endswith("classes.txt")


@pytest.mark.parametrize(
    "line",
    [
        "train/{0}.jpg\ttrainannot/{0}.png",
        r"C:\My Data\train\{0}.PNG C:\My Data\trainannot\{0}.PNG",
        '"./train/{0}.png","./trainannot/{0}.png"',
        "{0}.png",
        "{0}",
    ],
)
def test_split_list_forms(tmp_path, line):
    (trees.camvid(tmp_path) / "train.txt").write_text("\n".join(map(line.format, ["train_1", "train_0"])))
    dataset = open_dataset(tmp_path)
    assert [sample.name for sample in dataset.split("train")] == ["train_1", "train_0"]
    assert dataset.report.findings == ()


@pytest.mark.parametrize(
    ("line", "severity", "message"),
    [
        ("gone.png", "error", "line 3: 'gone.png' names no image"),
        ("train_0.png train_1.png", "error", "another mask"),
        ("train_0", "warning", "already listed in train.txt"),
        ("val_0", "warning", "val.txt: line 1: val_0.png is already listed in train.txt"),
    ],
)
def test_split_list_faults(tmp_path, line, severity, message):
    (trees.camvid(tmp_path) / "train.txt").write_text(f"train_0\ntrain_1\n{line}")
    *leaks, finding = trees.findings(tmp_path, severity)
    assert (message in finding, len(leaks)) == (True, line == "val_0")


def test_empty_split_list_is_an_error(tmp_path):
    (trees.flat(tmp_path, [0, 1]) / "val.txt").touch()
    assert "val.txt: lists no images" in trees.findings(tmp_path, "error")[0]


@pytest.mark.parametrize(
    "text",
    [
        "Name\nmask\nsmall car",
        "mask\nsmall\tcar  # parked or not",
        "id,name\n1,small car\n0,mask",
        '"0";"mask"\n"1";"small car"\n;\n',
        "0.0 mask\n1.0 small car",
        "class_name,id\nsmall car,1\nmask,0",
        "mask: 0\nsmall car: 1",
        "```text\nmask\nsmall car\n```",
    ],
)
def test_every_form_of_a_list_of_names_gives_the_same_numbers(tmp_path, text):
    (tmp_path / "classes.txt").write_text(text)
    assert tuple(read_classes(tmp_path / "classes.txt").values()) == ("mask", "small car")


@pytest.mark.parametrize(
    "names", [("zone 1", "zone 2"), ("Boeing 737", "Airbus 320"), ("3 wheeler", "car"), ("0", "1"), ("mask",)]
)
def test_a_number_may_be_part_of_a_name(tmp_path, names):
    (tmp_path / "classes.txt").write_text("\n".join(names))
    assert tuple(read_classes(tmp_path / "classes.txt").values()) == names


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("My classes\n0 car\n1 bus", "line 1: has no number"),
        ("0 car\n0 bus", "gives the number 0 to both 'car' and 'bus'"),
    ],
)
def test_a_list_that_could_shift_the_classes_is_refused(tmp_path, text, cause):
    (tmp_path / "classes.txt").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_classes(tmp_path / "classes.txt")


def test_a_first_class_called_mask_is_not_a_header(tmp_path):
    assert open_dataset(trees.flat(tmp_path, [0, 1], classes="mask\nface\nhair")).classes[0] == "mask"


@pytest.mark.parametrize("folder", [".", "Splits", "ImageSets", "ImageSets/Segmentation"])
def test_split_lists_are_found_in_the_usual_places(tmp_path, folder):
    (trees.flat(tmp_path, [0, 1], [0, 1]) / folder).mkdir(parents=True, exist_ok=True)
    (tmp_path / folder / "val.txt").write_text("1")
    assert [sample.name for sample in open_dataset(tmp_path).split("val")] == ["1"]
