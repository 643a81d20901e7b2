"""Destinations for events: events.jsonl, webhooks and MQTT brokers."""
