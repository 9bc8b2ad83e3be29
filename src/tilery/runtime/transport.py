"""A tensor's memory on the device, and the way there and back."""

from abc import ABC, abstractmethod

import numpy as np

from tilery.arrays.memory import WORTH_ALIGNING, aligned_empty
from tilery.dtypes import UINT8, Array


class Transport(ABC):
    """Its memory starts as zeros."""

    @abstractmethod
    def push(self, host: Array, offset: int) -> None:
        """Copies these host bytes to that place on the device."""

    @abstractmethod
    def pull(self, host: Array, offset: int) -> None:
        """Fills these host bytes from that place on the device."""


class EmulatedTransport(Transport):
    def __init__(self, nbytes: int, *, zeroed: bool = True) -> None:
        """Memory that a kernel is about to fill need not be `zeroed`."""
        if zeroed or nbytes >= WORTH_ALIGNING:
            self.memory = aligned_empty((nbytes,), UINT8.numpy, "a tensor on the NPU", zeroed=zeroed)
        else:
            self.memory = np.empty(nbytes, UINT8.numpy)

    @classmethod
    def holding(cls, memory: Array) -> "EmulatedTransport":
        """Takes over bytes that a kernel has filled."""
        transport = cls(0, zeroed=False)
        transport.memory = memory
        return transport

    def push(self, host: Array, offset: int) -> None:
        self.memory[offset : offset + len(host)] = host

    def pull(self, host: Array, offset: int) -> None:
        host[:] = self.memory[offset : offset + len(host)]
