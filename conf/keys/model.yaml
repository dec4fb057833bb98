path: ???                 # a hub id or a folder
revision: null            # branch, tag or commit on the hub; null: main
trust_remote_code: false  # run code that comes with the model
allow_pickle: false       # load .bin weights where there are no safetensors
