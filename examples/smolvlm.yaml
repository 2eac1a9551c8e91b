# A small model that reads images, on any laptop: pdserve up examples/smolvlm.yaml
# Then: pdserve chat --image photo.jpg
apiVersion: pdserve.dev/v1alpha1
kind: PDDeployment
metadata:
  name: smolvlm
spec:
  model:
    uri: HuggingFaceTB/SmolVLM-256M-Instruct
    architecture: idefics3
