"""The clouds' GPU instances, with their published figures.

AWS's are tested against moto's copy of the EC2 API's descriptions. Google's are from its page on GPU networking and its
tables of machine types, and Azure's from its pages on each series, without the NVLink between pairs of NC cards.
"""

import dataclasses
from typing import NamedTuple

from train.plan.chips import CHIPS
from train.plan.hardware import Hardware


class Instance(NamedTuple):
    chip: str
    gpus: int
    host_gib: float
    # Between hosts, for the whole instance. It leaves out bursts, and a card that the GPUs' traffic does not use.
    network_gigabits: float


INSTANCES = {
    # AWS
    "p4d.24xlarge": Instance("a100_40gb", 8, 1152, 400),
    "p4de.24xlarge": Instance("a100", 8, 1152, 400),
    "p5.4xlarge": Instance("h100", 1, 256, 100),
    "p5.48xlarge": Instance("h100", 8, 2048, 3200),
    "p5e.48xlarge": Instance("h200", 8, 2048, 3200),
    "p5en.48xlarge": Instance("h200", 8, 2048, 3200),
    "p6-b200.48xlarge": Instance("b200", 8, 2048, 3200),
    "g4dn.xlarge": Instance("t4", 1, 16, 5),
    "g4dn.2xlarge": Instance("t4", 1, 32, 10),
    "g4dn.4xlarge": Instance("t4", 1, 64, 20),
    "g4dn.8xlarge": Instance("t4", 1, 128, 50),
    "g4dn.12xlarge": Instance("t4", 4, 192, 50),
    "g4dn.16xlarge": Instance("t4", 1, 256, 50),
    "g4dn.metal": Instance("t4", 8, 384, 100),
    "g5.xlarge": Instance("a10g", 1, 16, 2.5),
    "g5.2xlarge": Instance("a10g", 1, 32, 5),
    "g5.4xlarge": Instance("a10g", 1, 64, 10),
    "g5.8xlarge": Instance("a10g", 1, 128, 25),
    "g5.12xlarge": Instance("a10g", 4, 192, 40),
    "g5.16xlarge": Instance("a10g", 1, 256, 25),
    "g5.24xlarge": Instance("a10g", 4, 384, 50),
    "g5.48xlarge": Instance("a10g", 8, 768, 100),
    "g6.xlarge": Instance("l4", 1, 16, 2.5),
    "g6.2xlarge": Instance("l4", 1, 32, 5),
    "g6.4xlarge": Instance("l4", 1, 64, 10),
    "g6.8xlarge": Instance("l4", 1, 128, 25),
    "g6.12xlarge": Instance("l4", 4, 192, 40),
    "g6.16xlarge": Instance("l4", 1, 256, 25),
    "g6.24xlarge": Instance("l4", 4, 384, 50),
    "g6.48xlarge": Instance("l4", 8, 768, 100),
    "g6e.xlarge": Instance("l40s", 1, 32, 2.5),
    "g6e.2xlarge": Instance("l40s", 1, 64, 5),
    "g6e.4xlarge": Instance("l40s", 1, 128, 20),
    "g6e.8xlarge": Instance("l40s", 1, 256, 25),
    "g6e.12xlarge": Instance("l40s", 4, 384, 100),
    "g6e.16xlarge": Instance("l40s", 1, 512, 35),
    "g6e.24xlarge": Instance("l40s", 4, 768, 200),
    "g6e.48xlarge": Instance("l40s", 8, 1536, 400),
    # Google Cloud
    "a2-highgpu-1g": Instance("a100_40gb", 1, 85, 24),
    "a2-highgpu-2g": Instance("a100_40gb", 2, 170, 32),
    "a2-highgpu-4g": Instance("a100_40gb", 4, 340, 50),
    "a2-highgpu-8g": Instance("a100_40gb", 8, 680, 100),
    "a2-megagpu-16g": Instance("a100_40gb", 16, 1360, 100),
    "a2-ultragpu-1g": Instance("a100", 1, 170, 24),
    "a2-ultragpu-2g": Instance("a100", 2, 340, 32),
    "a2-ultragpu-4g": Instance("a100", 4, 680, 50),
    "a2-ultragpu-8g": Instance("a100", 8, 1360, 100),
    "a3-highgpu-1g": Instance("h100", 1, 234, 25),
    "a3-highgpu-2g": Instance("h100", 2, 468, 50),
    "a3-highgpu-4g": Instance("h100", 4, 936, 100),
    "a3-highgpu-8g": Instance("h100", 8, 1872, 800),
    "a3-megagpu-8g": Instance("h100", 8, 1872, 1600),
    "a3-ultragpu-8g": Instance("h200", 8, 2952, 3200),
    "a4-highgpu-8g": Instance("b200", 8, 3968, 3200),
    "g2-standard-4": Instance("l4", 1, 16, 10),
    "g2-standard-8": Instance("l4", 1, 32, 16),
    "g2-standard-12": Instance("l4", 1, 48, 16),
    "g2-standard-16": Instance("l4", 1, 64, 32),
    "g2-standard-24": Instance("l4", 2, 96, 32),
    "g2-standard-32": Instance("l4", 1, 128, 32),
    "g2-standard-48": Instance("l4", 4, 192, 50),
    "g2-standard-96": Instance("l4", 8, 384, 100),
    # Azure
    "Standard_ND96asr_v4": Instance("a100_40gb", 8, 900, 1600),
    "Standard_ND96amsr_A100_v4": Instance("a100", 8, 1900, 1600),
    "Standard_ND96isr_H100_v5": Instance("h100", 8, 1900, 3200),
    "Standard_ND96isr_H200_v5": Instance("h200", 8, 1850, 3200),
    "Standard_NC24ads_A100_v4": Instance("a100_pcie", 1, 220, 20),
    "Standard_NC48ads_A100_v4": Instance("a100_pcie", 2, 440, 40),
    "Standard_NC96ads_A100_v4": Instance("a100_pcie", 4, 880, 80),
    "Standard_NC40ads_H100_v5": Instance("h100_nvl", 1, 320, 40),
    "Standard_NC80adis_H100_v5": Instance("h100_nvl", 2, 640, 80),
    "Standard_NC4as_T4_v3": Instance("t4", 1, 28, 8),
    "Standard_NC8as_T4_v3": Instance("t4", 1, 56, 8),
    "Standard_NC16as_T4_v3": Instance("t4", 1, 110, 8),
    "Standard_NC64as_T4_v3": Instance("t4", 4, 440, 32),
}


def instance_hardware(name: str) -> Hardware:
    chip, gpus, host_gib, gigabits = INSTANCES[name]
    own = dataclasses.replace(CHIPS[chip], per_host=gpus, host_gib=host_gib / gpus, network_gbs=gigabits / 8 / gpus)
    return Hardware(own, gpus, group_name=name)
