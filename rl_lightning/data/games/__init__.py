"""Experience from games: each seat's own trajectory, and evaluation against opponents."""
