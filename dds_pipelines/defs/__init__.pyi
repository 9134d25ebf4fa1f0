from .build import build_definitions as build_definitions
from .component import DdsProject as DdsProject
from .data_versions import when_data_changed as when_data_changed
