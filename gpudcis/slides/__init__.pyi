from .info import SlideInfo
from .reader import create_array_slide, open_slide
from .slide import PyramidSlide, Slide

__all__ = ["PyramidSlide", "Slide", "SlideInfo", "create_array_slide", "open_slide"]
