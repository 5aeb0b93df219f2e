"""The converters of ATen ops. Each module enters its own in the table."""

from graphc.support.discovery import import_all

import_all(__name__)
