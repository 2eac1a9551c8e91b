"""Lets a weight with act-order take the kernels of plain groups, by reordering its inputs."""

from dataclasses import dataclass, replace

from torch import Tensor

from pdserve_kernels.cuda.triton.products.job import Job, Product


@dataclass(frozen=True, slots=True)
class ReorderedProduct:
    product: Product
    order: Tensor  # the input that each of the product's columns takes

    @property
    def nbytes(self) -> int:
        return self.product.nbytes + self.order.nbytes

    def __call__(self, job: Job) -> Tensor:
        return self.product(replace(job, x=job.x.index_select(1, self.order), late=False))
