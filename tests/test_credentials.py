import pytest

from fsodkit.credentials import redact_credentials, redact_response, strip_credentials


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://h/a.tif?X-Amz-Date=1&versionId=7&X-Amz-Signature=s", "https://h/a.tif?versionId=7"),
        ("https://h/a.tif?AWSAccessKeyId=k&Expires=1&Signature=s%3D", "https://h/a.tif"),
        ("https://h/a.tif?sp=r&st=1&se=2&sv=3&sr=b&snapshot=4&sig=s", "https://h/a.tif?snapshot=4"),
        ("https://h/a.tif?generation=5&X-Goog-Signature=s", "https://h/a.tif?generation=5"),
        ("https://h/a.tif?Policy=p&Signature=s&Key-Pair-Id=k", "https://h/a.tif"),
        ("https://h/get?id=3&access_token=s!x&api_key=s", "https://h/get?id=3"),
        ("https://h/a.tif?key=0123456789abcdef&code=DE", "https://h/a.tif?code=DE"),
        ("https://h/get?id=3&tempauth=s&code=0123456789ab==", "https://h/get?id=3"),
        ("https://h/a.tif?md5=0123456789abcdef&expires=1", "https://h/a.tif"),
        ("https://ann:p@ss@h/a@2x.tif", "https://h/a@2x.tif"),
        ("zip+https://h/a.zip?token=s!in/a.tif", "zip+https://h/a.zip!in/a.tif"),
        ("/vsizip/{/vsicurl/https://h/a.zip?sig=s}/a.tif", "/vsizip/{/vsicurl/https://h/a.zip}/a.tif"),
        ("/vsicurl?header.X-Key=s&url=https%3A%2F%2Fh%2Fa%3Fsig%3Ds", "/vsicurl?url=https%3A%2F%2Fh%2Fa"),
    ],
)
def test_credentials_are_stripped(url, expected):
    assert strip_credentials(url) == expected


@pytest.mark.parametrize("query", ["key=scenes/a.tif", "sr=4326&st=2020", "author=ann", "path=a/token=b"])
def test_parameters_that_select_a_resource_are_kept(query):
    assert strip_credentials(f"https://h/get?{query}") == f"https://h/get?{query}"


def test_a_message_keeps_its_punctuation():
    message = "https://h/a.tif?sig=s: failed ('a.tif?token=s'). Why? Ask ann@h."
    assert redact_credentials(message) == "https://h/a.tif: failed ('a.tif'). Why? Ask ann@h."


def test_a_credential_in_a_response_body_is_redacted():
    url = "https://h/a.tif?id=12345678&Signature=abcd%2Fefgh"
    assert redact_response("<S>abcd/efgh</S> 12345678", url) == "<S>***</S> 12345678"
