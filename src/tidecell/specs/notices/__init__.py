"""Notices: the channels that an admin declares, and what a job asks to have sent to them."""
