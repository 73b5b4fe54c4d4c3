version: v2
modules:
  - path: proto
lint:
  use: [STANDARD]
  except:
    # Get, List, Delete and Watch take the same request for every kind, and Get returns the resource.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
breaking:
  use: [WIRE_JSON]
