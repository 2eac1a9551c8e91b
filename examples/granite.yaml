# A small mixture of experts that runs on a laptop with 8 GB of memory: pdserve up examples/granite.yaml
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata:
  name: granite
spec:
  model:
    uri: ibm-granite/granite-3.1-1b-a400m-instruct
    architecture: granitemoe
    maxContext: 8192
  prefill:
    maxBatchTokens: 256
    kvCacheTokens: 16384
  decode:
    kvCacheTokens: 16384
