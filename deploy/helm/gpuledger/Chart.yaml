apiVersion: v2
name: gpuledger
description: A ledger for GPU memory that inference engines share
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
