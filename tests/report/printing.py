"""Printing a page to PDF with Chromium, and reading it back with PDFium."""

import numpy as np
import pypdfium2


def print_page(page):
    """Return the first printed page as int RGB at 144 dpi, and the text of all pages that lies on the paper."""
    with pypdfium2.PdfDocument(page.pdf(format="A4", prefer_css_page_size=True)) as document:
        text = "\n".join(sheet.get_textpage().get_text_bounded() for sheet in document)
        return np.array(document[0].render(scale=2).to_pil().convert("RGB")).astype(int), text
