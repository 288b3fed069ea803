from fsodkit.artifacts.schemas.common import decode_images, encode_images
from fsodkit.credentials import restore_credentials
from fsodkit.structures.dataset import Image


def test_signed_url_in_a_stored_file_is_restorable_but_not_stored_again():
    signed_url = "https://example.invalid/stored.tif?sig=secret"
    images = decode_images(encode_images([Image("stored", signed_url, 8, 8)]))
    assert encode_images(images)[0]["path"] == "https://example.invalid/stored.tif"
    assert restore_credentials(images[0].path) == signed_url
