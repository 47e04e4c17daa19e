# A v6e 4x4 node pool on GKE. It needs the JobSet controller, an image with the tpu extra, and a service account
# podtune that can write to the bucket. This has not been run on a cluster.
# It is valid by the schemas of JobSet v1alpha2 and Kubernetes 1.33.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata: {name: podtune}
spec:
  failurePolicy:
    maxRestarts: 20
    restartStrategy: BlockingRecreate   # the old pods are gone before the new ones lock the folder
    rules: [{name: badInput, action: FailJobSet, onJobFailureReasons: [PodFailurePolicy]}]
  replicatedJobs:
    - name: hosts
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          parallelism: 4
          completions: 4
          backoffLimit: 0
          podFailurePolicy:
            rules: [{action: FailJob, onExitCodes: {operator: In, values: [2]}}]
          template:
            spec:
              serviceAccountName: podtune
              restartPolicy: Never
              terminationGracePeriodSeconds: 600
              nodeSelector: {cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice, cloud.google.com/gke-tpu-topology: 4x4}
              containers:
                - name: podtune
                  image: MY_IMAGE
                  command: [podtune, --config, llama3_8b.yaml, "model.source=gs://my-bucket/base",
                            "data.train=gs://my-bucket/chats.jsonl", "output=gs://my-bucket/run"]
                  resources: {limits: {google.com/tpu: 4}}
