# A reward server that speaks OpenRLHF's protocol. It needs the `api` extra.
#   overopt gold=server gold.url=http://localhost:5000/get_reward
kind: server
