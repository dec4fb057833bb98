# Short questions written for this project.
path: null
