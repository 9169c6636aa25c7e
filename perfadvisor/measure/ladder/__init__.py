"""Decides what a ladder tries, keeps and recommends, and how it spends its time."""
