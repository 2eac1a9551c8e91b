apiVersion: v2
name: pdserve
description: An operator for prefill/decode-disaggregated LLM serving
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0" # for the webhook's matchConditions
