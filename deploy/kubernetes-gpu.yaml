# Two hosts of eight GPUs. It needs the JobSet controller, an image with the cuda and k8s extras, and the right for
# this service account to write to the bucket. This has not been run on a cluster.
# It is valid by the schemas of JobSet v1alpha2 and Kubernetes 1.33.
apiVersion: v1
kind: ServiceAccount
metadata: {name: podtune}
---
# JAX finds the other hosts by asking the API server for its pod and its Job.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: podtune}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: podtune}
subjects: [{kind: ServiceAccount, name: podtune}]
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: podtune}
---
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
      replicas: 1   # JAX counts the pods of one Job
      template:
        spec:
          completionMode: Indexed
          parallelism: 2   # hosts
          completions: 2
          backoffLimit: 0
          podFailurePolicy:
            rules: [{action: FailJob, onExitCodes: {operator: In, values: [2]}}]
          template:
            spec:
              serviceAccountName: podtune
              restartPolicy: Never
              terminationGracePeriodSeconds: 600
              tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
              # NCCL needs more shared memory than a container's 64 MiB.
              volumes: [{name: shm, emptyDir: {medium: Memory}}]
              containers:
                - name: podtune
                  image: MY_IMAGE
                  command: [podtune, --config, llama3_8b.yaml, "model.source=gs://my-bucket/base",
                            "data.train=gs://my-bucket/chats.jsonl", "output=gs://my-bucket/run"]
                  resources: {limits: {nvidia.com/gpu: 8}}
                  volumeMounts: [{name: shm, mountPath: /dev/shm}]
