import re
from pathlib import Path

from fsodkit.settings.reference import render_reference

ROOT = Path(__file__).parents[1]


def test_settings_page_matches_generated_reference():
    assert (ROOT / "docs" / "settings.md").read_text(encoding="utf-8") == render_reference()


def test_relative_links_and_anchors_resolve():
    for source in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = source.read_text(encoding="utf-8")
        for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target_path = source.parent / target if target else source
            assert target_path.exists(), f"{source.name} links to {target}"
            if heading:
                titles = re.findall(r"^#+ (.*)", target_path.read_text(encoding="utf-8"), re.MULTILINE)
                assert heading in {
                    re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
                }
