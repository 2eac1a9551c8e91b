# gpt-oss-20b on one GPU, in its published MXFP4. `pdserve plan examples/gpt-oss-20b.yaml` sizes it.
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata:
  name: gpt-oss-20b
spec:
  topology: colocated
  model:
    uri: openai/gpt-oss-20b
    architecture: gpt_oss
  device: cuda
  decode:
    resources:
      limits: {nvidia.com/gpu: 1}
