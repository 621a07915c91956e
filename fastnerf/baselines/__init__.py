"""An adapter through which nerfbaselines trains, renders and scores both methods."""
