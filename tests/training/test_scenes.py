import cv2
import numpy as np
import pytest

from streamer.detection.models import CpdManifest
from streamer.synthetic.cracks import rasterise_cracks
from streamer.synthetic.masonry import MasonryWall
from streamer.training import scene_stream
from streamer.training.datasets import find_examples
from streamer.training.patches import PatchSampler
from streamer.training.scenes import SceneGenerator
from streamer.training.training_images import TrainingImages
from tests.support.images import generate_wall


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    image, mask = generate_wall((256, 256), ((0, 60), (256, 200)))
    for name, pixels in (("images", image), ("masks", mask), ("ignore", ~mask)):
        (directory / name).mkdir()
        cv2.imwrite(str(directory / name / "a.png"), pixels)
    images = TrainingImages.from_datasets([find_examples(directory, ("train",))], directory / "pixels")
    return SceneGenerator(PatchSampler(images, 144))


def test_scenes_include_cracks_negatives_and_ignored_pixels(generator):
    rng = np.random.default_rng(0)
    scenes = [generator.generate_scene(rng) for _ in range(300)]
    assert {(plane.shape, plane.dtype.name) for scene in scenes for plane in (scene.image, scene.target)} == {
        ((144, 144), "uint8")
    }
    assert 0.5 < np.mean([scene.target.any() for scene in scenes]) < 0.75
    assert 0.15 < np.mean([scene.ignored is not None and scene.ignored.mean() > 128 for scene in scenes]) < 0.35


def test_scenes_do_not_depend_on_the_number_of_cores(generator, monkeypatch):
    def read_images(cpu_count):
        monkeypatch.setattr(scene_stream, "get_cpu_count", lambda: cpu_count)
        with scene_stream.open_scene_stream(generator, CpdManifest(), np.random.default_rng(0)) as stream:
            return [stream.pop_scene()[1] for _ in range(20)]

    np.testing.assert_array_equal(read_images(1), read_images(2))


@pytest.mark.parametrize("seed", range(4))
def test_stepped_crack_is_connected_and_follows_the_joints(seed):
    wall = MasonryWall((400, 400), np.eye(2), np.zeros(2), course_px=50, brick_length_px=140, joint_px=6)
    _, mask = rasterise_cracks(wall.generate_stepped_crack(np.random.default_rng(seed), 4), wall.size_wh)
    y, x = np.nonzero(mask)
    bed_distances, head_distances = np.abs((y - 200 + 25) % 50 - 25), np.abs((x - 200 + 35) % 70 - 35)
    assert np.mean(np.minimum(bed_distances, head_distances) <= 8) > 0.95
    assert cv2.connectedComponents(cv2.dilate(mask, np.ones((7, 7), np.uint8)))[0] == 2
