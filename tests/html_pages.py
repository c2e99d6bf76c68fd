"""Reads the text and the links of the pages that the project writes."""

from html.parser import HTMLParser

MARKUP = '"><script>alert(1)</script>{{ 7 * 7 }}&amp;'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(path.read_text("utf-8").partition("</style>")[2])

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts += [data.strip()] if data.strip() else []
