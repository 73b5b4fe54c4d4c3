"""Takes two blocks from an address pool, through stubs that grpcio-tools generated."""

import os
from pathlib import Path

import grpc
from fairlead.v1 import address_pb2 as address
from fairlead.v1 import address_pb2_grpc as services
from fairlead.v1.resource_pb2 import DeleteRequest, Metadata
from google.rpc.error_details_pb2 import BadRequest, ErrorInfo
from grpc_status import rpc_status

POOL = "python"
TEAMS = ["team-a", "team-b"]


def connect() -> grpc.Channel:
    credentials = grpc.composite_channel_credentials(
        grpc.ssl_channel_credentials(Path(os.environ["FAIRLEAD_CA"]).read_bytes()),
        grpc.access_token_call_credentials(os.environ["FAIRLEAD_TOKEN"]),
    )
    return grpc.secure_channel(os.environ["FAIRLEAD_ADDRESS"], credentials)


def allocation(
    name: str, spec: address.AllocationSpec
) -> address.ApplyAllocationRequest:
    resource = address.Allocation(metadata=Metadata(name=name), spec=spec)
    return address.ApplyAllocationRequest(resource=resource)


def explain(call: grpc.Call) -> str:
    """An error carries a stable reason, and the field at fault if there is one."""
    info, request = ErrorInfo(), BadRequest()
    status = rpc_status.from_call(call)
    for detail in status.details if status else []:
        _ = detail.Unpack(info) or detail.Unpack(request)
    fields = [violation.field for violation in request.field_violations]
    return " at ".join([info.reason, *fields])


def main() -> None:
    with connect() as channel:
        pools = services.AddressPoolServiceStub(channel)
        allocations = services.AllocationServiceStub(channel)

        blocks = address.PoolRange(cidr="10.64.0.0/16", host_bits=8)
        spec = address.AddressPoolSpec(space=POOL, ipv4=blocks)
        pool = address.AddressPool(metadata=Metadata(name=POOL), spec=spec)
        pools.Apply(address.ApplyAddressPoolRequest(resource=pool))

        for team in TEAMS:
            wanted = address.AllocationSpec(pool=POOL)
            reply = allocations.Apply(allocation(f"{POOL}-{team}", wanted))
            print(team, *reply.resource.status.cidrs)

        try:
            wanted = address.AllocationSpec(cidrs=["10.64.0.0/99"])
            allocations.Apply(allocation(f"{POOL}-typo", wanted))
        except grpc.RpcError as error:
            assert isinstance(error, grpc.Call)
            print("refused:", explain(error))

        for team in TEAMS:
            allocations.Delete(DeleteRequest(name=f"{POOL}-{team}"))
        pools.Delete(DeleteRequest(name=POOL))


if __name__ == "__main__":
    main()
