"""Parsing an HTML report into its text, table rows and elements."""

from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements = []
        self.rows = []
        self._texts = []
        self._in_cell = False
        self.feed(html)
        self.text = " ".join("".join(self._texts).split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag == "tr":
            self.rows.append([])
        elif tag in ("th", "td"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        if tag in ("th", "td"):
            self._in_cell = False

    def handle_data(self, data):
        self._texts.append(data)
        if self._in_cell:
            self.rows[-1][-1] += data

    def get_attributes(self, tag, name):
        return [attrs[name] for element_tag, attrs in self.elements if element_tag == tag and name in attrs]


def read_page(path):
    return Page(path.read_text(encoding="utf-8"))
