import logging

import pytest


@pytest.fixture(autouse=True)
def warnings_reach_caplog(caplog):
    caplog.set_level(logging.INFO, "fastnerf")
    logging.getLogger("fastnerf").handlers = []  # an earlier `main` leaves one on a closed stream
