"""The one-stage detector that `find` trains: a small head on a frozen backbone."""
