pool: 12600
