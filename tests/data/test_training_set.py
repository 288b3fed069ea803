from fsodkit.data.training_set import filter_labelled_scenes
from fsodkit.structures.dataset import Dataset, Image
from fsodkit.structures.instances import Instances


def test_an_empty_tile_is_kept_only_if_its_scene_has_a_label():
    scenes = {"a1": "a", "b1": "b", "b2": "b", "c": None, "d": None}
    images = tuple(Image(name, name, 9, 9, scene=scene) for name, scene in scenes.items())
    instances = Instances.from_boxes([[0, 0, 5, 5]] * 2, image_indices=[2, 4])
    dataset = filter_labelled_scenes(Dataset(images, ("ship",), instances))
    assert [image.id for image in dataset.images] == ["b1", "b2", "d"]
    assert dataset.instances.image_indices.tolist() == [1, 2]
