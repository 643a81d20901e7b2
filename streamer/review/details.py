"""Applies a `details` request to the stored report details."""

import hashlib
from io import BytesIO

from msgspec import UNSET
from msgspec.structs import asdict, replace

from streamer.errors import InputError
from streamer.events import Author
from streamer.exports.logo import convert_logo
from streamer.messaging.requests import ActionRequest, DetailsRequest
from streamer.store.reader import StoreReader
from streamer.store.review_records import DetailsRecord


def build_details_record(reader: StoreReader, request: DetailsRequest, author: Author) -> DetailsRecord:
    """Text is stripped, and empty text clears a detail."""
    details, logo = reader.reviews.read_details(), reader.read_logo()
    values = {
        name: (value.strip() if isinstance(value, str) else value) or None
        for name, value in asdict(request).items()
        if value is not UNSET and name not in ActionRequest.__struct_fields__
    }
    authors = details.authors | dict.fromkeys(values, author)
    if "logo" in values:
        del values["logo"]
        logo = request.logo or None
        values["logo_sha256"] = logo and _hash_logo(logo)
    return DetailsRecord(replace(details, **values, authors=authors), logo)


def _hash_logo(logo: bytes) -> str:
    """Raise `InputError` unless the report can show the logo."""
    try:
        convert_logo(BytesIO(logo), ("PNG", "JPEG"))
    except ValueError as error:
        raise InputError(f"the logo is {error}") from None
    return hashlib.sha256(logo).hexdigest()
