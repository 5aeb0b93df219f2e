"""This package holds the converters of ATen ops. Each module enters its converters in the table when it is imported."""

from graphc.support.discovery import import_all

import_all(__name__)
