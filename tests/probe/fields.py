"""Fields whose Python values are not what their columns hold."""

import secrets

from django.db import models


class Sealed(models.TextField):
    """Like an encrypted field, it stores one value differently each time."""

    def get_prep_value(self, value):
        if value is None or hasattr(value, "resolve_expression"):
            return value
        return f"{secrets.token_hex(4)}:{value.encode().hex()}"

    def from_db_value(self, value, expression, connection):
        return value and bytes.fromhex(value.split(":")[1]).decode()


class Vector:
    """Like an array of NumPy, it has no JSON form and no answer to `==`."""

    def __init__(self, text):
        self.text = text

    def __eq__(self, other):
        raise ValueError("The truth value of a vector is ambiguous.")

    __hash__ = None


class VectorField(models.TextField):
    def get_prep_value(self, value):
        return value.text if isinstance(value, Vector) else value

    def from_db_value(self, value, expression, connection):
        return value and Vector(value)
