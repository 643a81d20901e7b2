import cv2
import numpy as np
import pytest

from streamer.errors import InputError
from streamer.training.datasets import find_examples
from streamer.training.degradations import add_h264_artefacts, add_light_spot, add_motion_blur, add_stains
from streamer.training.evaluation import evaluate_detector
from tests.support.commands import run_command
from tests.support.images import generate_wall


@pytest.fixture
def mislabelled_dataset(tmp_path):
    """Three cracked images and two crack-free ones. One cracked image is in `clear/`."""
    cracked, clear = generate_wall((256, 256), ((0, 0), (256, 256)))[0], generate_wall((256, 256))[0]
    images = {"crack/a": cracked, "crack/b": cracked, "clear/c": clear, "clear/d": clear, "clear/mislabelled": cracked}
    for name, image in images.items():
        (tmp_path / "tiles" / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(tmp_path / "tiles" / f"{name}.png"), image)
    return tmp_path / "tiles"


def test_image_level_labels_give_flagged_rates(detector, mislabelled_dataset):
    evaluation = evaluate_detector(detector, find_examples(mislabelled_dataset, ("test",)))
    assert evaluation.counts.compute_metrics() == {"cracked flagged": 1, "clear flagged": 1 / 3, "image F1": 0.8}
    assert [example.path.stem for example in evaluation.worst_examples] == ["mislabelled"]


def test_evaluate_prints_metrics_and_writes_contact_sheet(mislabelled_dataset, tmp_path):
    result = run_command("evaluate", mislabelled_dataset, "--out", tmp_path / "errors", "--condition", "light-spot")
    assert "clear flagged         0.333" in result.stdout
    contact_sheet = cv2.imread(str(tmp_path / "errors/tiles.png")).astype(int)
    assert (contact_sheet[..., 2] - contact_sheet[..., 0] > 100).sum() > 500


def test_ignored_pixels_are_not_scored(detector, tmp_path):
    image, label = generate_wall((256, 256), ((0, 128), (256, 128)))
    right_half = np.zeros_like(label)
    right_half[:, 128:] = 255

    def measure_f1(name, pixels):
        (tmp_path / name).mkdir()
        cv2.imwrite(str(tmp_path / name / "a.png"), pixels)
        return evaluate_detector(detector, find_examples(tmp_path, ("test",))).counts.centreline.f1

    (tmp_path / "images").mkdir()
    cv2.imwrite(str(tmp_path / "images/a.png"), image)
    assert measure_f1("masks", label & ~right_half) == pytest.approx(2 / 3, abs=0.05)
    assert measure_f1("ignore", right_half) > 0.98


def test_light_spot_falls_off_linearly():
    degraded = add_light_spot(np.full((200, 300), 50, np.uint8))
    assert (degraded[100, 100], degraded[100, 175], degraded[100, 250], degraded[0, 299]) == (152, 101, 50, 50)


def test_motion_blur_scales_with_image_size_at_15_degrees():
    image = np.zeros((1024, 2048), np.uint8)
    image[500, 1000] = 255
    rows, columns = np.nonzero(add_motion_blur(image))
    assert np.hypot(np.ptp(rows), np.ptp(columns)) == pytest.approx(40, abs=2)
    assert np.degrees(np.arctan(-np.polyfit(columns, rows, 1)[0])) == pytest.approx(15, abs=1)


def test_h264_is_lossy_and_does_not_shift_image():
    image = generate_wall((321, 243), ((160, 0), (160, 243)))[0]
    degraded = add_h264_artefacts(image)
    errors = [cv2.absdiff(degraded, np.roll(image, shift, axis=1)).mean() for shift in (-1, 0, 1)]
    assert 0.5 < errors[1] < min(errors[0], errors[2])


def test_stains_are_deterministic_and_darken_part_of_image():
    image = np.full((400, 400), 200, np.uint8)
    stained = add_stains(image)
    assert (stained == add_stains(image)).all()
    assert 0.15 < (cv2.blur(stained, (9, 9)) < 160).mean() < 0.5


def test_predicted_types_are_compared_with_types_csv(detector, mislabelled_dataset):
    content = "\ufeffImage,Type\r\ncrack/a.png, Left_Oblique\r\ncrack\\b.png,alligator\r\nclear/c.png,mesh\r\n,\r\n"
    (mislabelled_dataset / "types.csv").write_text(content, "utf-8")
    metrics = evaluate_detector(detector, find_examples(mislabelled_dataset, ("test",))).counts.compute_metrics()
    assert (metrics["listed type accuracy"], metrics["commonest listed type"]) == (1 / 3, 2 / 3)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "no header has the columns image and type"),
        ("image,type\ncrack/a.png,wiggly", "line 2: 'wiggly' is not one of"),
        ("image,type\ncrack/z.png,mesh", "line 2: image 'crack/z.png' does not exist"),
    ],
)
def test_invalid_types_csv_raises_input_error(mislabelled_dataset, content, expected_message):
    (mislabelled_dataset / "types.csv").write_text(content)
    with pytest.raises(InputError, match=expected_message):
        find_examples(mislabelled_dataset, ("test",))
