path: ???                 # a hub id or a folder
revision: null            # branch, tag or commit on the hub; null: main
trust_remote_code: false  # allow the code that comes with the model to run
allow_pickle: false       # allow pickled (.bin) weights to load if the model has no safetensors
