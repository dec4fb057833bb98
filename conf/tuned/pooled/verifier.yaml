pool: 16
