"""What crosses between the coordinator and a worker. It needs only numpy and safetensors."""
